"""Performance metrics. Censoring is handled by IPCW, and confidence intervals treat the person as the sampling unit."""
