"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

StudyArgument = Annotated[Path, Argument(metavar="STUDY", help="Study file (TOML).")]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="Model file written by train.")]
OutOption = Annotated[Path, Option("--out", metavar="DIR", help="Output directory.")]
DataOption = Annotated[
    Path | None, Option("--data", metavar="DIR", help="Data directory, with the file names that the study gives.")
]
SiteStudyOption = Annotated[
    Path | None, Option("--study", metavar="FILE", help="Study file that describes another site's tables.")
]
PrefilteredOption = Annotated[
    bool, Option("--prefiltered", help="The data is already filtered by the patient lists that the model file omits.")
]
FoldsOption = Annotated[int | None, Option(metavar="N", help="Number of cross-validation folds. Overrides the study.")]
SeedOption = Annotated[int, Option(metavar="N", min=0, help="Random seed.")]
ForceOption = Annotated[bool, Option("--force", help="Overwrite existing output.")]
ClusterOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Address of a Dask scheduler to run on, such as tls://HOST:PORT.")
]
SharedOption = Annotated[
    Path | None, Option("--shared", metavar="DIR", help="Directory that all workers of the cluster can access.")
]
