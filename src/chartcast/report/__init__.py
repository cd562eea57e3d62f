"""The HTML report. It formats and draws the tables that `workflow` computes, with small-cell suppression."""
