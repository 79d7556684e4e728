"""Our TensorBoard tab, which shows the report that a run left in `rlprof/` beside its events."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from rlprof_tracking.records.folder import REPORT
from rlprof_tracking.records.keys import PREFIX


class ReportTab(TBPlugin):  # type: ignore[misc]
    plugin_name = "rlprof"

    def __init__(self, context: Any) -> None:
        self._context = context
        self._script = (Path(__file__).with_name("templates") / "tab.js").read_bytes()
        # TensorBoard asks for these two outside any guard, so they are made here, inside ours.
        self._metadata = FrontendMetadata(es_module_path="/tab.js", tab_name="rlprof", disable_reload=True)
        routes = {"/tab.js": self._serve_script, "/runs": self._serve_runs, "/report": self._serve_report}
        self._apps = {route: Request.application(serve) for route, serve in routes.items()}

    def frontend_metadata(self) -> Any:
        return self._metadata

    def get_plugin_apps(self) -> dict[str, Any]:
        return self._apps

    def is_active(self) -> bool:
        return bool(self._reports())

    def _event_folders(self) -> dict[str, str]:
        context = self._context
        if context.multiplexer is not None:  # the Python loader, which also knows the folders of --logdir_spec
            return dict(context.multiplexer.RunPaths())
        if not context.logdir or context.data_provider is None:
            return {}
        runs = context.data_provider.list_runs(RequestContext(), experiment_id="")
        return {run.run_name: os.path.join(os.path.expanduser(context.logdir), run.run_name) for run in runs}

    def _reports(self) -> dict[str, Path]:
        """By run name. A request only picks from these, and never forms a path."""
        reports = {}
        for run, folder in self._event_folders().items():
            path = Path(os.path.realpath(folder), PREFIX, REPORT)
            # A link could lead out of a shared log folder to any file of the user who runs TensorBoard.
            if os.path.isfile(path) and Path(os.path.realpath(path)) == path:
                reports[run] = path
        return reports

    def _serve_script(self, request: Any) -> Any:
        return Respond(request, self._script, "text/javascript")

    def _serve_runs(self, request: Any) -> Any:
        runs = [{"name": run, "written": os.path.getmtime(path)} for run, path in sorted(self._reports().items())]
        return Respond(request, runs, "application/json")

    def _serve_report(self, request: Any) -> Any:
        path = self._reports().get(request.args.get("run"))
        if path is None:
            return Respond(request, "This run has no report.", "text/plain", code=404)
        try:
            page = path.read_text("utf-8", errors="replace")
        except OSError as error:
            return Respond(request, f"This run's report cannot be read: {error.strerror}.", "text/plain", code=404)
        response = Respond(request, page, "text/html")
        # Whatever the file holds, it runs no script and has no access to TensorBoard.
        response.headers["Content-Security-Policy"] += ";sandbox"
        return response
