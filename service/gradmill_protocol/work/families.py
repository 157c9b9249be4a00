"""What is true of each distribution, so that other code asks for a property and not for a name."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class Family:
    values: Literal["index", "bit", "count", "real", "mixed"]
    """What a variable's value is. Only indices are int64 in the engine; the rest are float64."""
    coupled: bool = False
    """The variables compete for one list of items, so they are not independent."""
    maskable: bool = False
    """`action_mask`, or a logit of -inf, can forbid a category or an item."""
    positive: bool = False
    squash: Literal["tanh", "sigmoid"] | None = None
    """What takes the engine's unbounded sample to the value that a caller sees."""
    has_entropy: bool = True
    """In closed form."""
    has_kl: bool = True
    """In closed form."""

    def __post_init__(self) -> None:
        self.is_index = self.values == "index"
        self.is_bit = self.values == "bit"
        self.is_count = self.values == "count"
        self.is_real = self.values == "real"
        """Each variable then has two logits."""
        self.is_choice = (self.is_index or self.is_bit) and not self.coupled
        """Independent variables with a few values each: what tables and surrogates serve."""
        self.has_category_axis = self.is_index and not self.coupled
        """Each variable has its own row of logits, one for each category."""
        self.is_subset = self.is_bit and self.coupled
        self.is_coin = self.is_bit and not self.coupled
        self.sent_as_integers = self.values not in ("real", "mixed")


FAMILIES = {
    "categorical": Family("index", maskable=True),
    "bernoulli": Family("bit"),
    "ranking": Family("index", coupled=True, maskable=True, has_entropy=False, has_kl=False),
    "subset": Family("bit", coupled=True, maskable=True),
    "poisson": Family("count", has_entropy=False),
    "geometric": Family("count"),
    "binomial": Family("count", has_entropy=False),
    "negative_binomial": Family("count", has_entropy=False),
    "normal": Family("real"),
    "gamma": Family("real", positive=True),
    "tanh_normal": Family("real", squash="tanh", has_entropy=False),
    "beta": Family("real", positive=True, squash="sigmoid"),
    # A mixed problem's other properties come from its parts.
    "mixed": Family("mixed"),
}
