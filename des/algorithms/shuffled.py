"""Asynchronous SGD with recipients in shuffled order."""

from des.algorithms.uniform import Uniform


class Shuffled(Uniform):
    """`Uniform`, with recipients taken from a random permutation that is redrawn every n sends.

    References:
        Islamov, Safaryan and Alistarh 2024.
    """

    def start(self) -> None:
        self.remaining_recipients: list[int] = []  # consumed from the end
        self.server.send_all()

    def select_recipient(self) -> int:
        up = self.server.up
        while self.remaining_recipients and self.remaining_recipients[-1] not in up:
            self.remaining_recipients.pop()
        if not self.remaining_recipients:
            self.remaining_recipients = self.server.rng.permutation(list(up)).tolist()
        return self.remaining_recipients.pop()
