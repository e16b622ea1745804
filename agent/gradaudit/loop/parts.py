"""What the handlers of forward, backward and update share."""

from typing import NamedTuple

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.loop.discovery import Discovery
from gradaudit.loop.listening import Listening
from gradaudit.policy import Policy


class Parts(NamedTuple):
    context: Context
    detectors: Detectors
    policy: Policy
    deep: DeepAudits
    listening: Listening
    discovery: Discovery
