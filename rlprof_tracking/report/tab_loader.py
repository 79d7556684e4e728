"""The entry point of our TensorBoard tab.

An error while this module is imported would stop TensorBoard, so it imports nothing else of ours until `load`.
"""

from __future__ import annotations

import logging
from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class TabLoader(TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        try:
            from rlprof_tracking.report.tab import ReportTab

            return ReportTab(context)
        except Exception as error:
            logging.getLogger("rlprof_tracking").warning("rlprof: TensorBoard starts without our tab (%r)", error)
            return None
