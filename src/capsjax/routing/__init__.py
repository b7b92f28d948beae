"""The routing rules: each file has one paper's equations, as a function and as a `Routing`.

Start with `_dynamic.py` and `_em.py`. The public names are in `capsjax`.
"""

from typing import Any

from capsjax.routing._dynamic import (
    DynamicRouting,
    UniformRouting,
    dynamic_routing,
    uniform_routing,
)
from capsjax.routing._em import PAPER_FLOOR, EMRouting, em_params, em_routing
from capsjax.routing._given import EMResult, RoutingResult, example_keys, route
from capsjax.routing._heinsen import HeinsenRouting, heinsen_routing
from capsjax.routing._inverted_attention import InvertedAttentionRouting, inverted_attention_routing
from capsjax.routing._rule import (
    LayerShape,
    Routing,
    alike_in_all_rows,
    check_rule,
    checked_params,
    for_rotations,
)
from capsjax.routing._self_attention import SelfAttentionRouting, self_attention_routing
from capsjax.routing._self_routing import SelfRouting, self_routing
from capsjax.routing._sequence import init_sequence, sequence_routing
from capsjax.routing._variational import VariationalBayesRouting, variational_bayes_routing

# Every built-in rule, by the name that `--routing` takes.
RULES: dict[str, Any] = {
    "uniform": UniformRouting,
    "dynamic": DynamicRouting,
    "em": EMRouting,
    "variational-bayes": VariationalBayesRouting,
    "self-attention": SelfAttentionRouting,
    "inverted-attention": InvertedAttentionRouting,
    "self": SelfRouting,
    "heinsen": HeinsenRouting,
}

__all__ = [
    "PAPER_FLOOR",
    "RULES",
    "DynamicRouting",
    "EMResult",
    "EMRouting",
    "HeinsenRouting",
    "InvertedAttentionRouting",
    "LayerShape",
    "Routing",
    "RoutingResult",
    "SelfAttentionRouting",
    "SelfRouting",
    "UniformRouting",
    "VariationalBayesRouting",
    "alike_in_all_rows",
    "check_rule",
    "checked_params",
    "dynamic_routing",
    "em_params",
    "em_routing",
    "example_keys",
    "for_rotations",
    "heinsen_routing",
    "init_sequence",
    "inverted_attention_routing",
    "route",
    "self_attention_routing",
    "self_routing",
    "sequence_routing",
    "uniform_routing",
    "variational_bayes_routing",
]
