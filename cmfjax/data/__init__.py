"""Users' prompts and examples: reading, splitting, and the built-in sets.

A CSV has a header, under up to 20 lines of title, and commas, semicolons or tabs. Blank rows, the
header's case and the order of columns make no difference. Of a workbook, the first visible sheet
with a header is read, and a warning names other sheets and what is hidden. A cell merged over rows
belongs to each.

A number is taught as it is written or shown, so `1.50` stays `1.50`. In a workbook that covers
decimals, thousands, percentages, codes, dates in digits and currency signs; another format gives
the stored value, and a warning. Parquet's decimals and float32 keep their digits. Space around a
response is dropped, except an indent, and a prompt keeps every character.

Two column names of equal rank are ambiguous, and a prompt column that holds the answer is refused.
Of preference data only the chosen reply is taught, and a reply that is marked as bad is refused. A
row with an error such as `#N/A` is named and left out. Repeated rows and conflicting responses are
counted and kept.

A file may unpack to 1 GiB, and a field may have 131,072 characters.
"""

from cmfjax.data.columns import Columns
from cmfjax.data.conversations import Conversation
from cmfjax.data.reader import read_examples, read_prompts
from cmfjax.data.rows import Row

__all__ = ["Columns", "Conversation", "Row", "read_examples", "read_prompts"]
