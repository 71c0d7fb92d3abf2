"""Statistics of predictions, as functions of arrays. Each function's docstring gives its formula.

================== ======================================================================================
Module             Statistics
================== ======================================================================================
outcomes           All metrics of a binary outcome in one call; Brier score, log-loss; paired differences
discrimination     AUROC with DeLong's interval; AUPRC
calibration        The smooth calibration curve, ICI and ECE
calibration_slope  Calibration slope and intercept, observed/expected ratio
thresholds         Sensitivity, specificity, predictive values, net benefit; the rule-out threshold
curves             ROC, precision-recall, calibration and decision curves
doses              MAE, R², Bland-Altman limits, interval coverage; the joint loss of need and dose
group_differences  Differences in AUROC and calibration between two groups; Holm's adjustment
meta_analysis      Random-effects summaries across sites
stability          Instability of individual risks across refits
sample_size        Riley's criteria
descriptive        Summaries and comparisons for a table of characteristics; correlations
hypothesis_tests   The P values of those comparisons
control_limits     Limits for monitoring
stock              The distribution of total blood use, and the stock that covers it
overlap            A test of whether two samples share rows
estimate           `Estimate`, the result type of every metric, and its text form
sampling_error     Cluster-robust standard errors, Wilson's interval
bootstrap          Resampling of patients; percentile and bootstrap-t intervals
observed           The outcomes and patients that several methods' metrics share
logistic           Batches of small logistic regressions
refit_error        Widening of cross-validated intervals
inputs             Argument checks shared by the statistics
================== ======================================================================================
"""
