"""What every use of the Hugging Face Hub shares."""

import os
import sys

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"  # OWNER/NAME, to be matched with re.ASCII
_LONGEST_SECONDS = 10**6  # the client's sockets count milliseconds in 32 bits


def cap_timeouts() -> None:
    """Some machines say "no limit" with a number on which the Hub's client crashes."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (seconds := os.environ.get(name, "")).isdecimal() and int(seconds) > _LONGEST_SECONDS:
            os.environ[name] = str(_LONGEST_SECONDS)
            if constants := sys.modules.get("huggingface_hub.constants"):  # which has read them already
                setattr(constants, name, _LONGEST_SECONDS)


def answers(repository: str, file: str) -> bool:
    """One try. A download would retry for half a minute, and on a cluster the name is mostly a mistyped path."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        get_hf_file_metadata(hf_hub_url(repository, file), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # those of the network belong to whichever HTTP library the Hub's client uses
        return isinstance(error, HfHubHTTPError | HFValidationError)
    return True
