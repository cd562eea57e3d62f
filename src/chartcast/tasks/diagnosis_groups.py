"""The built-in diagnosis labels."""

from chartcast.core.study import DiagnosesTaskConfig

OTHER_LABEL = "other"

# ICD-9 codes start with a digit and ICD-10 codes with a letter. Where ICD-9 does use a letter (V01-V91, E000-E030 and
# E800-E999), none of these ICD-10 categories falls, so each pattern is safe without a version.
CARDIOVASCULAR: dict[str, tuple[str, ...]] = {
    "coronary heart disease": ("414*", "I25", *(f"I25{digit}*" for digit in "013456789")),
    "myocardial infarction": ("410*", "412*", "I21*", "I22*", "I252*"),
    "angina": ("4111*", "413*", "I20*", "I237*", "I2511*", "I257*"),
    "hypertension": ("401-405", "I10-I16", "I1A*"),
    "cerebral infarction": (
        *(f"{artery}1" for artery in (4330, 4331, 4332, 4333, 4338, 4339, 4340, 4341, 4349)),
        "I63*",
    ),
    "hyperlipidaemia": (*(f"272{digit}*" for digit in "01234"), *(f"E78{digit}*" for digit in "012345")),
    "diabetes": ("249*", "250*", "E08-E14"),
    "chronic kidney disease": ("403*", "404*", "585*", "I12*", "I13*", "N18*"),
}


def get_label_patterns(task: DiagnosesTaskConfig) -> dict[str, tuple[str, ...]]:
    """Return the code patterns of each label of `task`. A label without patterns matches all unmatched codes."""
    return task.labels if isinstance(task.labels, dict) else CARDIOVASCULAR | {OTHER_LABEL: ()}
