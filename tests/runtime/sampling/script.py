"""Making a random model write given tokens."""

from stepgraph import LogitsProcessor


class Script(LogitsProcessor):
    """Prefers `extra_args["script"]`, token by token, wherever that is allowed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scripts = {}

    def wanted_by(self, params):
        return "script" in (params.extra_args or {})

    def admit(self, slot, params):
        self.scripts[slot] = params.extra_args["script"]

    def apply(self, scores, rows):
        for row in rows.active.nonzero()[:, 0].tolist():
            num_outputs = int(rows.lengths[row] - rows.prompt_lengths[row])
            for token in self.scripts[int(rows.slots[row])][num_outputs : num_outputs + 1]:
                scores[row, token] += 1000
