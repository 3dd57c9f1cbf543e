"""The worker's options for its webhook."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from stream_app.cli.options import setting
from stream_app.errors import ArmstreamError

if TYPE_CHECKING:
    from stream_app.runtime.notify.webhook import Webhook


@dataclass(frozen=True)
class Notifying:
    webhook: Annotated[
        str | None, setting("webhook", "Where to post changes of verdict, and guardrails.", "URL")
    ] = field(default=None, repr=False)
    webhook_secret: Annotated[
        str | None, setting("webhook-secret", "Signs those posts. Prefer ARMSTREAM_WEBHOOK_SECRET.")
    ] = field(default=None, repr=False)
    webhook_secret_file: Annotated[
        Path | None, setting("webhook-secret-file", "A file that holds that secret.", "FILE")
    ] = None

    def read(self) -> "Webhook | None":
        from stream_app.runtime.notify.webhook import Webhook

        return Webhook.parse(self.webhook, self._secret())

    def _secret(self) -> str | None:
        if self.webhook_secret_file is None:
            return self.webhook_secret
        if self.webhook_secret is not None:
            raise ArmstreamError(
                "give --webhook-secret or --webhook-secret-file, not both (ARMSTREAM_ variables count too)"
            )
        try:
            return self.webhook_secret_file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            # Not its name, which may be the secret given to the wrong option.
            raise ArmstreamError(f"cannot read --webhook-secret-file: {error.strerror}") from None
