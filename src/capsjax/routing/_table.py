"""Every built-in rule, by the name that `--routing` takes.

`capsjax.nn` exports each rule's description from here, and `capsjax` its functions.
"""

from collections.abc import Callable
from typing import Any

from capsjax.routing._dynamic import (
    DynamicRouting,
    UniformRouting,
    dynamic_routing,
    uniform_routing,
)
from capsjax.routing._em import EMRouting, conv_em_routing, em_routing
from capsjax.routing._heinsen import HeinsenRouting, heinsen_routing
from capsjax.routing._inverted_attention import InvertedAttentionRouting, inverted_attention_routing
from capsjax.routing._self_attention import SelfAttentionRouting, self_attention_routing
from capsjax.routing._self_routing import SelfRouting, self_routing
from capsjax.routing._variational import VariationalBayesRouting, variational_bayes_routing

_TABLE: dict[str, tuple[Any, ...]] = {
    "uniform": (UniformRouting, uniform_routing),
    "dynamic": (DynamicRouting, dynamic_routing),
    "em": (EMRouting, em_routing, conv_em_routing),
    "variational-bayes": (VariationalBayesRouting, variational_bayes_routing),
    "self-attention": (SelfAttentionRouting, self_attention_routing),
    "inverted-attention": (InvertedAttentionRouting, inverted_attention_routing),
    "self": (SelfRouting, self_routing),
    "heinsen": (HeinsenRouting, heinsen_routing),
}

RULES: dict[str, Any] = {name: row[0] for name, row in _TABLE.items()}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for row in _TABLE.values() for function in row[1:]
}
