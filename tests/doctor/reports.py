"""Reads what `rollout-farm doctor` prints."""

import re

from rollout_farm.doctor.findings import CHECKS

_ENTRY = re.compile(r"^(ok|warning|PROBLEM|skipped) +(\w+) +.*(?:\n {19}.*)*", re.MULTILINE)


class Report:
    def __init__(self, status, log):
        self.status, self.log = status, log
        self._entries = [(found[1].lower(), found[2], found[0]) for found in _ENTRY.finditer(log)]
        assert self.checks() == set(CHECKS) and "Traceback" not in log, log
        assert all("fix: " in text for kind, _, text in self._entries if kind == "problem"), log

    def checks(self, kind=None):
        return {check for found, check, _ in self._entries if kind in (None, found)}

    def entries(self, check, kind=None):
        return [text for found, name, text in self._entries if name == check and kind in (None, found)]

    def of(self, check):
        return "\n".join(self.entries(check))
