//! Statistics, findings, diff and the HTML report.
