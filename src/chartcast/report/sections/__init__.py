"""The sections of the report. Each formats tables from `workflow`, and computes no statistic."""
