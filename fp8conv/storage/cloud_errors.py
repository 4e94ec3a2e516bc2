"""Turns obstore's errors into messages that name the cause and the remedy."""

import os
import re
import urllib.error
import urllib.request

from fp8conv.errors import Fp8convError, InputError, MachineError, redact

_WRONG_REGION = re.compile(r"incorrectly configured region|AuthorizationHeaderMalformed|\b301 M")
_CHECK_SETTINGS = "check the address, and the credential, region and endpoint variables"


class AccessDenied(InputError):
    """The server answered 403."""


def explain(error: Exception, action: str, place: str, bucket_url: str) -> Fp8convError:
    """The error to raise when `action` (list, read, write or remove) has failed on `place`."""
    # The rest of obstore's text is a debug dump, and a response body can quote credentials.
    text = str(error).split("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", text)
    cause = code[1] if code else redact(text.split("<?xml")[0].split("<Error")[0]).strip(": \n")
    failure = f"cannot {action} {place}"
    if bucket_url.startswith("s3") and _WRONG_REGION.search(text):
        named = re.search(r"<Region>([\w-]+)</Region>", text)
        region = named[1] if named else _ask_region(bucket_url)
        if region:
            return InputError(f"{failure}: the bucket is in {region}; set AWS_REGION={region}")
        return InputError(f"{failure}: the bucket is in another region; set AWS_REGION to that")
    if "403 Forbidden" in text:
        need = "a folder needs permission to list it (s3:ListBucket); " if action == "list" else ""
        return AccessDenied(f"{failure}: {cause}; {need}{_CHECK_SETTINGS}")
    if re.search(r"\b40[014] [A-Z]", text) or isinstance(error, ValueError):
        return InputError(f"{failure}: {cause}; {_CHECK_SETTINGS}")
    return MachineError(f"{failure}: {cause}; check the network and run the command again")


def _ask_region(bucket_url: str) -> str | None:
    """S3 names a bucket's region in a header of every answer about it, even a refusal."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")
    url = f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket_url.partition('://')[2]}"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, method="HEAD"), timeout=10
        ) as reply:
            headers = reply.headers
    except urllib.error.HTTPError as refusal:
        headers = refusal.headers
    except (OSError, ValueError):
        return None
    region: str | None = headers.get("x-amz-bucket-region")
    return region
