"""Patterns for the string formats that llguidance lacks, or matches too loosely."""

NATIVE_FORMATS = frozenset({"email", "hostname", "ipv4", "ipv6", "uri"})
"""Left to llguidance."""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"

# Python's timedelta holds a billion days, and pydantic's parser about a million hours.
_N = "[0-9]{1,6}"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "(?:{})".format(
    "|".join(
        [
            f"{_GROUP}(?::{_GROUP}){{7}}",
            f"::(?:{_GROUP}(?::{_GROUP}){{0,6}})?",
            f"(?:{_GROUP}:){{7}}:",
            *(f"(?:{_GROUP}:){{{n}}}:(?:{_GROUP}(?::{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)),
        ]
    )
)
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _ipv4_network() -> str:
    """The bits past the prefix must be zero."""
    networks = [r"0\.0\.0\.0/0"]
    for prefix in range(1, 33):
        whole, bits = divmod(prefix - 1, 8)
        last = "|".join(map(str, range(0, 256, 128 >> bits)))
        networks.append(rf"(?:{_OCTET}\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}/{prefix}")
    return f"(?:{'|'.join(networks)})"


def _ipv6_network() -> str:
    """Prefixes of whole groups."""
    networks = ["::/0", f"{_IPV6}/128"]
    networks += [f"(?:{_GROUP}:){{1,{groups}}}:/{16 * groups}" for groups in range(1, 8)]
    return f"(?:{'|'.join(networks)})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_HOST = rf"(?:{_LABEL}\.)*[a-zA-Z]+"
_URL_CHARACTER = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_PATH = f"(?:/{_URL_CHARACTER}+)*/?"
_QUERY = rf"(?:\?(?:{_URL_CHARACTER}|[/?])*)?(?:#(?:{_URL_CHARACTER}|[/?])*)?"
_PORT = "(?::(?:[1-5][0-9]{4}|[1-9][0-9]{0,3}))?"
URL_SCHEME = "[a-z][a-z0-9+]*"
URL_AFTER_SCHEME = (
    f"://(?:[a-zA-Z0-9_]+(?::[a-zA-Z0-9_]+)?@)?(?:{_HOST}|{_IPV4}){_PORT}{_PATH}{_QUERY}"
)
_URL = URL_SCHEME + URL_AFTER_SCHEME
_URL_REFERENCE = f"(?:{_URL}|(?:[a-zA-Z0-9._~-]+)?{_PATH}{_QUERY})"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_JSON_POINTER = "(?:/(?:[^/~]|~[01])*)*"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": "-?(?:0|[1-9][0-9]*)(?:/[1-9][0-9]*)?",
    "color": f"#(?:{_HEX}{{3}}){{1,2}}",
    "ipvanyaddress": f"(?:{_IPV4}|{_IPV6})",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"(?:{_IPV4_INTERFACE}|{_IPV6_INTERFACE})",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"(?:{_ipv4_network()}|{_ipv6_network()})",
    "idn-email": _EMAIL,
    "name-email": f"[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>",
    "idn-hostname": _HOST,
    "iri": _URL,
    "multi-host-uri": _URL,
    "uri-reference": _URL_REFERENCE,
    "iri-reference": _URL_REFERENCE,
    "json-pointer": _JSON_POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_JSON_POINTER})",
}
FORMAT_PATTERNS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}

UNSUPPORTED_FORMATS = frozenset({"regex", "uri-template"})
"""JSON Schema defines them and validators check them, but no pattern can."""
