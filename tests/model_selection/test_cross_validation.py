import numpy as np

from gibleed.cohort.loading import load_cohort
from gibleed.model_selection.cross_validation import fit_and_cross_validate
from gibleed.model_selection.splits import split_cohort
from gibleed.study.loader import load_study
from gibleed.utils.parallel import ignore_progress
from support.small_study import build_frame, build_study, replace_cells


def test_fold_models_ignore_their_held_out_rows():
    study = load_study(build_study(validation={"folds": 2}))
    frame = replace_cells(build_frame(300), "Pulse", dict.fromkeys(range(0, 300, 7), "NA"))
    split_indices = split_cohort(study, load_cohort(study, frame).cohort)
    held_out_indices = np.setdiff1d(np.arange(300), split_indices.get_train_indices("cv")[0])
    replacements = build_frame(300, seed=1)
    changed_frame = frame.with_columns(
        frame[name].clone().scatter(held_out_indices, replacements[name].gather(held_out_indices))
        for name in ("Hb", "Transfused", "RBC")
    )

    original, changed = (
        fit_and_cross_validate(load_cohort(study, data), split_indices, ignore_progress).fold_fits
        for data in (frame, changed_frame)
    )

    for method in ("clinical", "logistic"):
        fit_pairs = zip(original[method], changed[method], strict=True)
        is_equal = [first.model.model_dump_json() == second.model.model_dump_json() for first, second in fit_pairs]
        assert is_equal == [True, False]
