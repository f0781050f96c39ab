"""The file and directory names in the output directory of a batch run."""

from echotorch.io import decisions

DATABASE_FILE_NAME = "batch.sqlite"
LOOP_OUTPUT_DIRECTORY = "outputs"
RESULTS_FILE_NAME, STUDIES_FILE_NAME, SUMMARY_FILE_NAME = "results.csv", "studies.csv", "summary.html"
COHORT_FILE_NAMES = (STUDIES_FILE_NAME, "segments.csv", "studies.xlsx")
OUTPUT_FILE_NAMES = (RESULTS_FILE_NAME, *COHORT_FILE_NAMES, SUMMARY_FILE_NAME)
RESERVED_NAMES = (
    *OUTPUT_FILE_NAMES,
    LOOP_OUTPUT_DIRECTORY,
    decisions.DECISION_DIRECTORY_NAME,
    *(DATABASE_FILE_NAME + suffix for suffix in ("", "-wal", "-shm", "-journal")),
)
