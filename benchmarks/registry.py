"""The list of benchmarks. Each module defines `run_benchmark(config) -> list[Table]`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    """A module of `benchmarks.<group>`, and the files that it needs in the data directory."""

    group: str
    description: str
    data_files: tuple[str, ...] = ()


CRASH2 = ("crash2.csv",)
COHORTS = ("crash2.csv", "eicu_all_stays.csv", "ist.csv", "support2.csv")
ALL_COHORTS = (*COHORTS, "danish_ed_primary.csv")
ALL_COHORT_FILES = (*ALL_COHORTS, "danish_ed_validation.csv")
# One file of each extract's directory.
EHR_FILES = (
    "mimic-iv-demo/hosp/admissions.csv.gz",
    "mimic-iv-demo-omop/person.csv.gz",
    "mimic-iv-demo-fhir/MimicEncounter.ndjson.gz",
    "eunomia-gibleed-omop/PERSON.csv.gz",
)
EICU_FILES = ("eicu-demo/patient.csv.gz", "eicu_gi_bleed.csv")

BENCHMARKS = {
    "learning_curves": Benchmark("accuracy", "accuracy by training size, against the ensemble", ALL_COHORT_FILES),
    "other_methods": Benchmark("accuracy", "accuracy against other tools and the papers' methods (hours)", COHORTS),
    "priors": Benchmark("accuracy", "fits with under ten events, and the cost of a wrong prior", ALL_COHORT_FILES),
    "prior_constants": Benchmark("accuracy", "the prior's constants, leaving one cohort out", COHORTS),
    "transfusion": Benchmark("accuracy", "transfusion and dose, group weights and the interaction screen", COHORTS),
    "dose_intervals": Benchmark("accuracy", "red-cell prediction intervals, against MAPIE", CRASH2),
    "papers": Benchmark("accuracy", "the five methods on CRASH-2 and on noise", CRASH2),
    "mcgb_splits": Benchmark("accuracy", "mcgb's splits by gain, against random split points", ALL_COHORTS),
    "interval_coverage": Benchmark("accuracy", "coverage of the report's 95% intervals", COHORTS),
    "paper_interval_coverage": Benchmark("accuracy", "the same for the papers' methods (hours)", COHORTS),
    "overlap": Benchmark("accuracy", "detection of development patients in a validation cohort", ALL_COHORTS),
    "updating": Benchmark("accuracy", "model updating over time and across countries", COHORTS),
    "pooling": Benchmark(
        "accuracy", "pooling summaries, against sharing rows and BFI", (*ALL_COHORTS, "danish_ed_validation.csv")
    ),
    "monitoring": Benchmark("accuracy", "drift alarms: a real change, and false alarms", CRASH2),
    "volume_alarms": Benchmark("accuracy", "alarms for gaps and falls in the number of records"),
    "blood_stock": Benchmark("accuracy", "how often the forecast stock suffices", CRASH2),
    "init_mapping": Benchmark("accuracy", "columns that `init` maps", (*COHORTS, "eicu_gi_bleed.csv")),
    "note_findings": Benchmark("accuracy", "precision and recall of findings in notes", ("case_notes.csv",)),
    "score_cases": Benchmark("agreement", "published scores, against worked cases", ("score-cases.csv",)),
    "shap_agreement": Benchmark("agreement", "additive models' explanations, against shap"),
    "tree_agreement": Benchmark("agreement", "saved trees, against their libraries and shap", CRASH2),
    "simulation_marginals": Benchmark("agreement", "simulated cohorts, against published summaries"),
    "extraction_layouts": Benchmark("agreement", "`extract` in three layouts, against a calculation", EHR_FILES),
    "extraction_eicu": Benchmark("agreement", "`extract` on eICU, against a ready-made table", EICU_FILES),
    "commands": Benchmark("speed", "time and memory of each command from a cold start"),
    "release": Benchmark("speed", "training, validation and prediction, against release 0.1.0"),
    "single_fit": Benchmark("speed", "one fit of `clinical`, against tuned XGBoost", COHORTS),
    "scaling": Benchmark("speed", "`train` with ten times the rows, predictors, sites or outcomes"),
    "training_stages": Benchmark("speed", "time of each stage of training, with the optional refits"),
    "intake": Benchmark("speed", "reading, checking and writing tables"),
    "workbench": Benchmark("speed", "the workbench's response to each kind of edit, in Chromium"),
    "extraction": Benchmark("speed", "`extract` on 100 million events, against ACES and a bare scan"),
    "prediction": Benchmark("speed", "prediction in memory, against LightGBM"),
    "bootstrap": Benchmark("speed", "the bootstrap, against a loop over scikit-learn"),
    "service": Benchmark("speed", "latency and throughput of the API, CDS Hooks and the audit database"),
}
