"""Reading a run's Word files, and an independent check of every number in a manuscript's prose against metrics.json.

Each rule matches one kind of sentence, and lists the values that its numbers must be, in order. A sentence that has a
number and matches no rule is an error.
"""

import re
from io import BytesIO

import docx
from PIL import Image

from gibleed import __version__
from gibleed.clinical.scores.definitions import list_scores
from gibleed.methods.registry import METHODS
from gibleed.report.manuscript.builder import build_manuscript
from gibleed.report.renderers.word.document import render_docx

NUMBER_PATTERN = re.compile(r"(?<![\w.])−?\d+(?:,\d{3})*(?:\.\d+)?%?")
METRIC_KEYS = {
    "AUROC": "auroc",
    "Brier score": "brier",
    "calibration slope": "calibration_slope",
    "calibration intercept": "calibration_intercept",
    "O:E ratio": "observed_expected",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "positive predictive value": "ppv",
    "negative predictive value": "npv",
    "net benefit of treating all": "net_benefit_treat_all",
    "net benefit": "net_benefit",
    "proportion classed as low risk": "share_cleared",
    "mean absolute error": "mae",
    "coverage of the prediction interval": "coverage",
}
SPLIT_KEYS = {
    "cross-validation": "cv",
    "development cohort": "cv",
    "internal validation set": "internal",
    "validation cohort": "holdout",
}
COMPARATOR_KEYS = {
    "haemoglobin alone": "haemoglobin",
    "shock index": "shock_index",
    "ridge regression": "logistic",
    "Glasgow-Blatchford score": "gbs",
    "modified Glasgow-Blatchford score": "gbs_modified",
}
VARIABLE_KEYS = {"pulse": "heart_rate", "systolic pressure": "sbp"}
# Sentences whose numbers are settings of the software, and not results.
CONSTANTS = {
    "Validation requires at least": [100, 100],
    "considered meaningfully better than a comparator": [0.01],
    "Each subgroup with at least": [10],
    "Performance at sites with at least": [20],
    "To protect privacy": [5],
    "would have reduced those patients": [0.5],
    "slope shrunk toward": [1],
}


def render_word_file(run, name="manuscript.docx"):
    """Return a Word file of a run that wrote no files, with an empty image for each figure."""
    png = BytesIO()
    Image.new("RGB", (4, 3)).save(png, "png")
    content = build_manuscript(run.analysis, run.metrics, run.report)[name]
    return docx.Document(BytesIO(render_docx(content, dict.fromkeys(content.figures, png.getvalue()))))


def read_sections(document):
    """Return the body paragraphs under each first-level heading."""
    sections = {}
    paragraphs = []
    for paragraph in document.paragraphs:
        if paragraph.style.name == "Heading 1":
            paragraphs = sections[paragraph.text] = []
        elif paragraph.style.name in ("Body Text", "Normal") and paragraph.text:
            paragraphs.append(paragraph.text)
    return sections


def list_prose_sentences(document, metrics):
    """List the sentences of the prose, without citations, labels and the texts that are quoted from elsewhere."""
    sections = read_sections(document)
    text = " ".join(paragraph for name in sections if name != "References" for paragraph in sections[name])
    text = re.sub(r" ?\[[^\]]*\]", "", text)
    quotations = [
        __version__,
        *_list_texts(metrics),
        *(text for entry in METHODS for text in (entry.description.risk, entry.description.dose)),
    ]
    quotations += [score.label.partition(", ")[2] for score in list_scores()]
    for quotation in sorted(filter(NUMBER_PATTERN.search, quotations), key=len, reverse=True):
        text = re.sub(re.escape(quotation), "", text, flags=re.IGNORECASE)
    text = re.sub(r"(Table|Figure) S?\d+|95% |within \d+ \w+", "", text)
    return re.split(r"(?<=\.) +(?=[A-Z])", text)


def _list_texts(value, key=""):
    """List the reasons and the labels of exclusions in metrics.json."""
    if isinstance(value, dict):
        return [text for child_key, child in value.items() for text in _list_texts(child, child_key)]
    if isinstance(value, list):
        return [text for child in value for text in _list_texts(child)]
    return [value] if isinstance(value, str) and key.endswith(("reason", "label")) else []


def is_rounding_of(text, value):
    """Return whether `text` is `value`, rounded to the decimal places that it shows."""
    digits = text.rstrip("%").replace(",", "").replace("−", "-")
    scale = 100 if text.endswith("%") else 1
    return abs(float(digits) - scale * value) <= 0.5 * 10 ** -len(digits.partition(".")[2]) + 1e-9


def list_values(estimate):
    """List the numbers that an estimate of metrics.json prints as."""
    return [estimate[key] for key in ("estimate", "low", "high") if estimate.get(key) is not None]


def find_number_errors(document, metrics):
    """Return each sentence whose numbers differ from their sources or have none, and the count of numbers checked."""
    sources = _Sources(metrics)
    errors = []
    number_count = 0
    for sentence in list_prose_sentences(document, metrics):
        if numbers := NUMBER_PATTERN.findall(re.sub(r"“[^”]*”|(?<=at age ).*?(?= and |, a )", "", sentence)):
            expected = sources.list_expected_values(sentence)
            number_count += len(numbers)
            if len(numbers) != len(expected) or not all(map(is_rounding_of, numbers, expected)):
                errors.append((sentence, expected))
    return errors, number_count


def _find_key(keys, text, default=None):
    """Return the key of the longest name in `keys` that `text` contains."""
    names = [name for name in keys if name.lower() in text.lower()]
    return keys[max(names, key=len)] if names else default


def _to_key(phrase):
    return VARIABLE_KEYS.get(phrase, phrase.replace(" ", "_"))


def _list_proportion(count, total):
    return [count, count / total, total]


def _list_named_metrics(sentence, entry):
    """List the values in `entry` of each metric that `sentence` names before a number."""
    names = re.findall(rf"[Tt]he ({'|'.join(METRIC_KEYS)}) (?:was )?(?=[−\d])", sentence)
    return [value for name in names for value in list_values(entry[METRIC_KEYS[name]])]


class _Sources:
    """The entries of metrics.json that each kind of sentence must quote."""

    def __init__(self, metrics):
        self.metrics = metrics
        self.cohort = metrics["cohort"]
        self.outcome = metrics["primary_outcome"]
        self.method = metrics["method"] or metrics["reference"]
        self.split = metrics.get("verdicts", {}).get(self.outcome, {}).get("split", list(metrics["flow"]["splits"])[-1])

    def get_result(self, split=None, method=None, outcome=None):
        return self.metrics["outcomes"][outcome or self.outcome][split or self.split][method or self.method]

    def get_step(self, kind, target=None):
        return next(step for step in self.metrics["flow"]["steps"] if (step["kind"], step["target"]) == (kind, target))

    def list_expected_values(self, sentence):
        """List the values that the numbers of `sentence` must be; none if no rule matches it."""
        rules = self.get_cohort_rules(sentence) | self.get_model_rules(sentence) | self.get_score_rules(sentence)
        for pattern, list_sources in rules.items():
            if match := re.search(pattern, sentence):
                return list_sources(*match.groups())
        return _find_key(CONSTANTS, sentence, [])

    def get_cohort_rules(self, sentence):
        metrics = self.metrics
        cohort = self.cohort
        characteristics = cohort["characteristics"]
        size = metrics["sample_size"].get(self.outcome, {}).get("development")
        read_count = self.get_step("read")["count"]
        return {
            "The analysis included": lambda: [
                *dict.fromkeys([cohort["rows"], cohort["patients"]]),
                *filter(None, [cohort["sites"]]),
                *dict.fromkeys(cohort["years"] or []),
            ],
            "records in the data set, ": lambda: [*filter(None, [read_count, read_count - cohort["rows"]])],
            "^Mean age": lambda: [characteristics["age"][key] for key in ("mean", "sd")],
            "^Median age": lambda: [
                characteristics["age"][key] for key in ("median", "lower_quartile", "upper_quartile")
            ],
            "^Women accounted": lambda: _list_proportion(
                characteristics["sex"]["levels"]["female"], characteristics["sex"]["recorded"]
            ),
            "^In the development data": lambda: _list_proportion(
                *(metrics["case_mix"]["outcomes"][self.outcome]["development"][key] for key in ("events", "n"))
            ),
            " occurred in ": lambda: self.list_event_counts(sentence),
            "^At least one predictor": lambda: _list_proportion(cohort["incomplete_rows"], cohort["rows"])[:2],
            "^Values were .*missing for (.*)": lambda text: [
                value
                for name in re.findall(r"(?:^|, | and )([a-z ]+) in \d", text)
                for value in _list_proportion(characteristics[_to_key(name)]["missing"], cohort["rows"])[:2]
            ],
            "candidate predictor": lambda: [cohort["predictors"]],
            "-fold cross-validation": lambda: [cohort["folds"]],
            "criteria of Riley": lambda: [
                size[key] for key in ("parameters", "c_statistic", "patients_needed", "events_needed")
            ],
            "^The development cohort had": lambda: [size["patients"], size["events"]],
            "^A stratified random sample": lambda: [metrics["flow"]["splits"]["internal"]["rows"]],
            "(?:from (\\d+) onward )?were held out": lambda year: [
                metrics["flow"]["splits"]["holdout"]["rows"],
                *([int(year)] if year else []),
            ],
        }

    def list_event_counts(self, sentence):
        if not self.metrics["method"]:
            step = self.get_step("analysed", self.outcome)
            return _list_proportion(step["events"], step["count"])
        splits = [
            _find_key(SPLIT_KEYS, clause, self.split)
            for clause in sentence.partition(", and was")[0].split("%) of ")[1:]
        ]
        return [
            value for split in splits for value in _list_proportion(*map(self.get_result(split).get, ("events", "n")))
        ]

    def get_model_rules(self, sentence):
        metrics = self.metrics
        split = _find_key(SPLIT_KEYS, sentence, self.split)
        complete_case = metrics.get("complete_case")

        def list_metrics(entry):
            return _list_named_metrics(sentence, entry)

        def get_pooled(key):
            pooled = metrics["sites"]["outcomes"][self.outcome]["pooled"]
            return {metric: entry[key] for metric, entry in pooled.items()}

        def list_rule_out(outcome):
            entry = metrics["rule_out"][_to_key(outcome)]["splits"][split]["low_risk"]
            return [*list_metrics(entry), entry["missed"], entry["events"]]

        return {
            "[Pp]ooled over": lambda: [get_pooled("sites")["auroc"], *list_metrics(get_pooled("summary"))],
            "^In a new site": lambda: [
                value
                for name in re.findall(r"for the (AUROC|O:E ratio)", sentence)
                for value in list_values(get_pooled("new_site")[METRIC_KEYS[name]])[1:]
            ],
            "had complete data": lambda: _list_proportion(complete_case["complete_rows"], complete_case["n"]),
            "^In these complete": lambda: list_metrics(complete_case["outcomes"][self.outcome]["complete"]),
            "^In those with missing": lambda: list_metrics(complete_case["outcomes"][self.outcome]["incomplete"]),
            "^With the model refitted": lambda: list_metrics(complete_case["outcomes"][self.outcome]["refit"]),
            "^Before updating": lambda: list_metrics(metrics["update"]["outcomes"][self.outcome]["before"]),
            "change in log-loss": lambda: list_values(
                metrics["update"]["outcomes"][self.outcome]["difference"]["log_loss"]
            ),
            "^At the decision threshold of": lambda: [
                *dict.fromkeys(select(metrics["thresholds"][self.outcome][split]) for select in (min, max)),
                *list_metrics(self.get_result(split)),
            ],
            "^With the rule-out threshold for (.*?) in ": list_rule_out,
            r"Among recipients of (.*?) \(": lambda product: list_metrics(
                metrics["doses"][_to_key(product)][split][self.method]
            ),
            "^(?:For (.*), the|The) (.*?) was [−\\d.]+ (.*) and [−\\d.]+ (.*), a difference": self.list_subgroup_values,
            "had an AUROC of": lambda: self.list_comparison(_find_key(COMPARATOR_KEYS, sentence)),
            "^The largest shares.* came from (.*)": lambda text: [
                metrics["contributions_percent"][self.outcome][_to_key(name)] / 100
                for name in re.findall(r"(?:^|, | and )([a-z ]+) \(\d", text)
            ],
            "^The AUROC was": lambda: [
                value
                for outcome in map(_to_key, re.findall(r" for ([a-z ]+?)(?= and |,| \(|\.)", sentence))
                for value in list_values(self.get_result(metrics["verdicts"][outcome]["split"], None, outcome)["auroc"])
            ],
            "^(?:In cross-validation|In the [a-z ]+,|The calibration|At that threshold)": lambda: list_metrics(
                self.get_result(split)
            ),
        }

    def list_comparison(self, comparator):
        difference = self.metrics["differences"][self.outcome][self.split][comparator]
        values = [self.get_result(method=comparator)["auroc"]["estimate"]]
        if difference["n"] != self.get_result()["n"]:
            values += [difference["n"], difference["model"]["auroc"]["estimate"]]
        return values + list_values(difference["auroc"])

    def list_subgroup_values(self, outcome_phrase, metric_name, *subgroup_phrases):
        outcome = _to_key(outcome_phrase or self.outcome)
        metric = METRIC_KEYS[metric_name]
        variable, level = _parse_subgroup(subgroup_phrases[0])
        reference = _parse_subgroup(subgroup_phrases[1])[1]
        levels = self.metrics["subgroups"][outcome][self.split][variable]
        differences = self.metrics["subgroup_differences"][outcome][self.split][variable]
        assert differences["reference"] == reference
        difference = differences["levels"][level][metric]
        values = [levels[name][metric]["estimate"] for name in (level, reference)]
        return [*values, *list_values(difference), max(difference["adjusted_p_value"], 0.001)]

    def get_score_rules(self, sentence):
        metrics = self.metrics

        def get_ranked(outcome=None):
            return metrics["score_ranking"][outcome or self.outcome]["ranked"]

        def list_ranking():
            entries = [get_ranked()[_find_key(COMPARATOR_KEYS, clause)] for clause in sentence.split(") for ")[1:]]
            return [entries[0]["n"], *(value for entry in entries for value in list_values(entry["auroc"]))]

        def list_site_range():
            score = _find_key(COMPARATOR_KEYS, sentence)
            sites = metrics["sites"]["outcomes"][self.outcome]["each"].values()
            aurocs = [site["ranked"][score]["auroc"]["estimate"] for site in sites]
            return [min(aurocs), max(aurocs)]

        return {
            "with (?:every ranked|a calculable) score, the": list_ranking,
            "^Across sites": list_site_range,
            "^For (.*?), (.*) ranked first": lambda outcome, score: list_values(
                get_ranked(_to_key(outcome))[_find_key(COMPARATOR_KEYS, score)]["auroc"]
            ),
            "^With (.*) taken as positive at “(.*)”": lambda score, cut_off: _list_named_metrics(
                sentence, metrics["cut_offs"][self.outcome][_find_key(COMPARATOR_KEYS, score)][cut_off]
            ),
        }


def _parse_subgroup(phrase):
    """Return the variable and level of a phrase such as "in women" or "at site B"."""
    if phrase in ("in women", "in men"):
        return "sex", "female" if phrase == "in women" else "male"
    return re.fullmatch(r"(?:at|for) (\w+) “?(.*?)”?", phrase).groups()
