"""A workbook's cell as the text that its owner sees."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from openpyxl.utils.escape import unescape

from cmfjax.data.values import Noted

_LITERAL = r'(?:"[^"]*"|\\.|[$€£¥ ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#,##)?(0+)(?:\.(0+))?(%?)({_LITERAL})")
_ISO_FORMAT = re.compile(r"yyyy-mm-dd( hh?:mm:ss)?|hh:mm:ss")
_DIGIT_MASK = re.compile(r"[0() -]*0")
_DATE_FORMAT = re.compile(r"(?:(?:yyyy|yy|mm?|dd?)[./ -]){2}(?:yyyy|yy|mm?|dd?)")
# Excel shows this one in the order of each reader's own country.
_LOCAL_DATE = "mm-dd-yy"
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def shown(value: Any, number_format: str) -> str:
    """The label 1.50 is stored as 1.5 with the format 0.00."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return value if isinstance(value, Noted) else unescape(value).replace("\r\n", "\n")
    plain = number_format.replace("\\", "").removesuffix(";@").lower()
    if isinstance(value, datetime.date) and plain != _LOCAL_DATE and _DATE_FORMAT.fullmatch(plain):
        parts = {"yyyy": value.year, "yy": value.year % 100, "m": value.month, "d": value.day}
        return re.sub(
            "y+|m+|d+",
            lambda run: f"{parts.get(run[0], parts.get(run[0][0])):0{len(run[0])}}",
            plain,
        )
    if not isinstance(value, int | float):
        is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        text = str(value.date() if is_day else value)
        if _ISO_FORMAT.fullmatch(plain):
            return text
        return Noted.of(text, f"a date or time shown as {number_format} is read in ISO form")
    stored = str(value) if isinstance(value, int) else f"{value:.15g}"  # the digits that Excel has
    if number_format in ("General", "@"):
        return stored
    if found := _NUMBER_FORMAT.fullmatch(number_format):
        return _formatted(Decimal(stored), *found.groups(""))
    if _DIGIT_MASK.fullmatch(plain) and stored.isdigit() and len(stored) <= plain.count("0"):
        return plain.replace("0", "{}").format(*stored.zfill(plain.count("0")))
    return Noted.of(stored, f"a number shown as {number_format} is read as it is stored")


def _formatted(
    number: Decimal,
    before: str,
    thousands: str,
    whole: str,
    decimals: str,
    percent: str,
    after: str,
) -> str:
    scaled = abs(number) * (100 if percent else 1)
    rounded = _ROUNDING.quantize(scaled, Decimal(10) ** -len(decimals))
    width = len(whole) + len(decimals) + bool(decimals)
    before, after = (re.sub(r'\\(.)|"', r"\1", part) for part in (before, after))
    sign = "-" * (number < 0 < rounded)
    return f"{sign}{before}{rounded:0{width}{',' * bool(thousands)}f}{percent}{after}"
