"""Ids for requests whose caller has none of its own."""

import uuid


def random_uuid() -> str:
    return uuid.uuid4().hex
