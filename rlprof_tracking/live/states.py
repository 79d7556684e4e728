"""The states of a run in this process, and the ways between them."""

from __future__ import annotations

import enum


class State(enum.Enum):
    NEW = "nothing is measured, and nothing has been stored"
    PROVISIONAL = "measuring, but nothing is stored yet, so the run can still be dropped"
    RUNNING = "measuring and storing"
    STOPPING = "the same, after the loop has been told to stop"
    ENDING = "measuring has stopped, and the last window is on its way"
    PAUSED = "between two short calls of the training; the folder and the trackers stay open"
    COMPLETE = "the folder and the trackers are closed; another start resumes the run"


TRANSITIONS = {
    State.NEW: {State.PROVISIONAL},
    State.PROVISIONAL: {State.RUNNING, State.ENDING},
    State.RUNNING: {State.STOPPING, State.ENDING},
    State.STOPPING: {State.ENDING},
    State.ENDING: {State.NEW, State.PAUSED, State.COMPLETE},
    State.PAUSED: {State.RUNNING, State.COMPLETE},
    State.COMPLETE: {State.PROVISIONAL},
}

MEASURING = (State.PROVISIONAL, State.RUNNING, State.STOPPING)
STORING = (State.RUNNING, State.STOPPING)
