"""Mapping a layer onto an accelerator: the cost model, LOMA, and the searches. `search.map_layer` is the way in."""
