"""Our TensorBoard tab, which shows the report of each profiled run in the log folder, and compares runs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from rlprof_tracking.report.tab_runs import Shown, comparison_page, look_at, look_at_folder, places, run_folders

_TEMPLATES = Path(__file__).with_name("templates")


class ReportTab(TBPlugin):  # type: ignore[misc]
    plugin_name = "rlprof"

    def __init__(self, context: Any) -> None:
        self._context = context
        self._script = b"\n".join((_TEMPLATES / name).read_bytes() for name in ("page.js", "tab.js"))
        # TensorBoard asks for these two outside any guard, so they are made here, inside ours.
        self._metadata = FrontendMetadata(es_module_path="/tab.js", tab_name="rlprof", disable_reload=True)
        routes = {
            "/tab.js": self._serve_script,
            "/runs": self._serve_runs,
            "/report": self._serve_report,
            "/compare": self._serve_comparison,
        }
        self._apps = {route: Request.application(serve) for route, serve in routes.items()}

    def frontend_metadata(self) -> Any:
        return self._metadata

    def get_plugin_apps(self) -> dict[str, Any]:
        return self._apps

    def is_active(self) -> bool:
        return any(self._runs())

    def _event_folders(self) -> dict[str, str]:
        context = self._context
        if context.multiplexer is not None:  # the Python loader, which also knows the folders of --logdir_spec
            return dict(context.multiplexer.RunPaths())
        if not context.logdir or context.data_provider is None:
            return {}
        runs = context.data_provider.list_runs(RequestContext(), experiment_id="")
        return {run.run_name: os.path.join(os.path.expanduser(context.logdir), run.run_name) for run in runs}

    def _log_dirs(self) -> dict[str, str]:
        """By the name that TensorBoard puts before their runs."""
        if self._context.logdir:
            return {"": self._context.logdir}
        parts = filter(None, (getattr(self._context.flags, "logdir_spec", "") or "").split(","))
        named = (re.fullmatch(r"(?:([^/:]+):(?!//))?(.*)", part) for part in parts)
        return {found[1] or found[2]: found[2] for found in named if found}

    def _runs(self) -> Iterator[tuple[str, Shown]]:
        """Each with its name. A request only picks from these, and never forms a path."""
        seen = set()
        for run, events in sorted(self._event_folders().items()):
            for place in places(events):
                if shown := look_at(place):
                    seen.add(shown.id)
                    yield (run if place.name == self.plugin_name else f"{run} [{place.name}]"), shown
        for prefix, log_dir in self._log_dirs().items():
            root = os.path.realpath(os.path.expanduser(log_dir))
            for run_dir in run_folders(root):
                if (shown := look_at_folder(run_dir)) and shown.id not in seen:
                    yield Path(prefix, run_dir.relative_to(root)).as_posix(), shown

    def _serve_script(self, request: Any) -> Any:
        return Respond(request, self._script, "text/javascript")

    def _serve_runs(self, request: Any) -> Any:
        runs = sorted(dict(self._runs()).items())
        return Respond(request, [_listed(name, shown) for name, shown in runs], "application/json")

    def _serve_report(self, request: Any) -> Any:
        if (shown := dict(self._runs()).get(request.args.get("run"))) is None:
            return Respond(request, "This run has no report.", "text/plain", code=404)
        return _respond_with(request, shown.page)

    def _serve_comparison(self, request: Any) -> Any:
        runs = dict(self._runs())
        names = list(dict.fromkeys(request.args.getlist("run")))
        if len(names) < 2 or not runs.keys() >= set(names):
            return Respond(request, "Tick two or more of the runs that are listed.", "text/plain", code=404)
        return _respond_with(request, lambda: comparison_page([(name, runs[name]) for name in names]))


def _respond_with(request: Any, make_page: Callable[[], str]) -> Any:
    try:
        response = Respond(request, make_page().encode(errors="replace"), "text/html")
    except ValueError as error:
        return Respond(request, str(error).encode(errors="replace"), "text/plain", code=404)
    # Whatever the file holds, it runs no script, also when it is opened by its own address.
    response.headers["Content-Security-Policy"] += ";sandbox"
    return response


def _listed(name: str, shown: Shown) -> dict[str, Any]:
    return {"name": name, "status": shown.status, "changed": shown.changed, "note": shown.note}
