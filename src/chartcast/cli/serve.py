"""The serve command."""

import os
from contextlib import suppress
from typing import Annotated

from typer import Option

import chartcast
from chartcast.cli.options import ModelArgument, PrefilteredOption, SiteStudyOption
from chartcast.cli.terminal import print_text
from chartcast.core.diagnostics import Diagnostic, log_diagnostics
from chartcast.core.errors import make_missing_extra_error
from chartcast.core.reason_codes import Code


def run_serve(
    model: ModelArgument,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="TCP port. 0 selects a free port.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Address to listen on. Other than loopback, it requires CHARTCAST_TOKEN.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Additional name to accept in the Host header. Repeatable.")
    ] = None,
    study: SiteStudyOption = None,
    prefiltered: PrefilteredOption = False,
) -> None:
    """Serve predictions over HTTP, with a single-patient page."""
    # For one patient's few rows, the overhead of threads and of the streaming engine exceeds the work itself.
    # Polars reads these variables when it is first imported.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    os.environ.setdefault("POLARS_ENGINE_AFFINITY", "in-memory")
    try:
        from chartcast.serve import AccessConfig, create_app, open_listener, run_server
    except ModuleNotFoundError:
        raise make_missing_extra_error("The server", "serve") from None

    # The token is not an option, because other users of the machine can read a command line.
    access = AccessConfig(host, os.environ.get("CHARTCAST_TOKEN"), tuple(allow_host or ()))
    trained_predictor = chartcast.load(model, prefiltered=prefiltered)
    site_study = chartcast.Study.load(study) if study else None
    predictor = trained_predictor.with_study(site_study, data={})
    predictor.check_scoring_study()
    log_diagnostics(trained_predictor.diagnose_site_study(site_study) if site_study else [])
    app = create_app(predictor, access)
    if access.is_remote:
        message = "The server uses plain HTTP. Put a TLS proxy in front of it, or records are sent unencrypted."
        log_diagnostics([Diagnostic(Code.UNENCRYPTED_HTTP, message)])
    with open_listener(host, port) as listener, suppress(KeyboardInterrupt):
        url_host = f"[{host}]" if ":" in host else host
        print_text(f"Serving {model.name} at http://{url_host}:{listener.getsockname()[1]}/")
        run_server(app, listener)
