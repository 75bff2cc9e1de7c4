"""Tiny language models with random weights, in folders like those that optimum and onnxruntime-genai write."""

import json

import numpy as np
import onnx

from .onnx_text import parse

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, POSITIONS, FRAMES = 40, 64, 4, 2, 16, 64, 6
END = 39
_CACHE = f"float[batch, {KEY_HEADS}, past, {HEAD}]"
_SIZES = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "axis0": [0],
    "axis1": [1],
    "axis2": [2],
    "query_shape": [0, 0, HEADS, HEAD],
    "key_shape": [0, 0, KEY_HEADS, HEAD],
    "group_shape": [1, 1, HEADS // KEY_HEADS, 1, 1],
    "head_shape": [0, HEADS, -1, HEAD],
    "joined_shape": [0, 0, WIDTH],
}


def _weights():
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(("wq", "wo", "xq", "we"), (WIDTH, WIDTH))
    shapes |= dict.fromkeys(("wk", "wv", "xk", "xv"), (WIDTH, KEY_HEADS * HEAD))
    shapes |= {"table": (VOCABULARY, WIDTH), "places": (POSITIONS, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= dict.fromkeys(("cosines", "sines"), (POSITIONS, HEAD // 2))
    weights = {name: (rng.standard_normal(shape) / 4).astype(np.float32) for name, shape in shapes.items()}
    return weights | {"root_scale": HEAD**-0.25, "hidden": -1e30, "shown": 0.0} | _SIZES


def _heads(name, x, weights, shape):
    return f"""
        {name}_flat = MatMul ({x}, {weights})
        {name}_split = Reshape ({name}_flat, {shape})
        {name} = Transpose <perm = [0, 2, 1, 3]> ({name}_split)"""


def _attention(name, query, key, value, bias):
    """As PyTorch exports it: both factors are scaled, and the shared heads are repeated."""
    repeated = "".join(
        f"""
        {name}_{kind}_grouped = Unsqueeze ({cache}, axis2)
        {name}_{kind}_repeated = Expand ({name}_{kind}_grouped, group_shape)
        {name}_{kind} = Reshape ({name}_{kind}_repeated, head_shape)"""
        for kind, cache in (("k", key), ("v", value))
    )
    return f"""{repeated}
        {name}_columns = Transpose <perm = [0, 1, 3, 2]> ({name}_k)
        {name}_scaled_columns = Mul ({name}_columns, root_scale)
        {name}_scaled_query = Mul ({query}, root_scale)
        {name}_scores = MatMul ({name}_scaled_query, {name}_scaled_columns)
        {name}_biased = Add ({name}_scores, {bias})
        {name}_weights = Softmax <axis = -1> ({name}_biased)
        {name}_mixed = MatMul ({name}_weights, {name}_v)
        {name}_by_token = Transpose <perm = [0, 2, 1, 3]> ({name}_mixed)
        {name} = Reshape ({name}_by_token, joined_shape)"""


def _self_attention(key_out, value_out, has_past):
    join = "Concat <axis = 2> (past_key_values.0.{0}, {1})" if has_past else "Identity ({1})"
    prefix = "decoder." if "decoder" in key_out or not has_past or key_out.startswith("then") else ""
    return f"""
        {_heads("q", "x", "wq", "query_shape")} {_heads("k", "x", "wk", "key_shape")}
        {_heads("v", "x", "wv", "key_shape")}
        {key_out} = {join.format(f"{prefix}key", "k")}
        {value_out} = {join.format(f"{prefix}value", "v")}"""


def _model(text):
    """ONNX's text has no dots in names, so the caches' are put in afterwards."""
    weights = _weights()
    model = parse(
        text.replace("past_key_values.0.", "PAST_").replace("present.0.", "PRESENT_").replace("coder.", "coder_")
    )

    def restored(name):
        if not name.startswith(("PAST_", "PRESENT_")):
            return name
        return name.replace("coder_", "coder.").replace("PAST_", "past_key_values.0.").replace("PRESENT_", "present.0.")

    used = set()
    for graph in (model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))):
        for value in (*graph.input, *graph.output):
            value.name = restored(value.name)
        for node in graph.node:
            node.input[:], node.output[:] = map(restored, list(node.input)), map(restored, list(node.output))
            used.update(node.input)
    constants = parse("g () => () {}", **{name: value for name, value in weights.items() if name in used})
    model.graph.initializer.extend(constants.graph.initializer)
    return model


_OUTPUTS = f"float[batch, tokens, {VOCABULARY}] logits, float[] present.0.key, float[] present.0.value"
_LOGITS = """
        projected = MatMul (attended, wo)
        y = Add (x, projected)
        {} = MatMul (y, head)"""


def plain_decoder():
    """The cache grows by Concat, and the caller gives the mask and the positions."""
    return _model(f"""
      g (int64[batch, tokens] input_ids, int64[batch, total] attention_mask, int64[batch, tokens] position_ids,
         {_CACHE} past_key_values.0.key, {_CACHE} past_key_values.0.value) => ({_OUTPUTS}) {{
        words = Gather (table, input_ids)
        placed = Gather (places, position_ids)
        x = Add (words, placed)
        {_self_attention("present.0.key", "present.0.value", has_past=True)}
        mask_shape = Shape (attention_mask)
        total = Gather (mask_shape, one)
        key_places = Range (zero, total, one)
        query_places = Transpose (position_ids)
        is_earlier = LessOrEqual (key_places, query_places)
        is_token = Cast <to = 9> (attention_mask)
        is_seen = And (is_earlier, is_token)
        bias = Where (is_seen, shown, hidden)
        {_attention("attended", "q", "present.0.key", "present.0.value", "bias")}
        {_LOGITS.format("logits")}
      }}""")


def grouped_decoder(more_attributes=""):
    """The cache grows inside GroupQueryAttention, which only counts the mask."""
    cache = f"float[batch, {KEY_HEADS}, past, head_size]"
    return _model(f"""
      g (int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
         {cache} past_key_values.0.key, {cache} past_key_values.0.value) => ({_OUTPUTS}) {{
        count = ReduceSum <keepdims = 0> (attention_mask, axis1)
        last = Sub (count, one)
        last32 = Cast <to = 6> (last)
        mask_shape = Shape (attention_mask)
        total = Gather (mask_shape, one)
        total32 = Cast <to = 6> (total)
        x = Gather (table, input_ids)
        q = MatMul (x, wq)
        k = MatMul (x, wk)
        v = MatMul (x, wv)
        attended, present.0.key, present.0.value = com.microsoft.GroupQueryAttention
          <num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}, do_rotary = 1 {more_attributes}>
          (q, k, v, past_key_values.0.key, past_key_values.0.value, last32, total32, cosines, sines)
        {_LOGITS.format("logits")}
      }}""")


def encoder():
    return _model(f"""
      g (float[batch, {FRAMES}, {WIDTH}] features) => (float[batch, {FRAMES}, {WIDTH}] last_hidden_state) {{
        mixed = MatMul (features, we)
        last_hidden_state = Tanh (mixed)
      }}""")


def merged_decoder():
    """An If holds two decoders. The one with a past gives empty tensors for the encoder's caches."""
    kinds = [f"{part}.{kind}" for part in ("decoder", "encoder") for kind in ("key", "value")]

    def branch(name, has_past):
        outputs = [f"{name}_{output}" for output in ("logits", "dk", "dv", "ek", "ev")]
        if has_past:
            cross = "past_key_values.0.encoder.key", "past_key_values.0.encoder.value"
            rest = "".join(f"{output} = Slice ({cross[0]}, axis0, axis0, axis0)\n" for output in outputs[3:])
        else:
            cross = outputs[3:]
            rest = "".join(map(_heads, cross, ["encoder_hidden_states"] * 2, ("xk", "xv"), ["key_shape"] * 2))
        return f"""{name} () => ({", ".join(f"float[] {output}" for output in outputs)}) {{
            x = Gather (table, input_ids)
            {_self_attention(outputs[1], outputs[2], has_past)} {rest}
            {_attention("own", "q", outputs[1], outputs[2], "shown")}
            {_heads("asked", "own", "xq", "query_shape")}
            {_attention("attended", "asked", *cross, "shown")}
            {_LOGITS.format(outputs[0])}
          }}"""

    pasts = [f"float[batch, {KEY_HEADS}, {kind[:7]}_length, {HEAD}] past_key_values.0.{kind}" for kind in kinds]
    presents = [f"present.0.{kind}" for kind in kinds]
    return _model(f"""
      g (int64[batch, tokens] input_ids, float[batch, encoder_length, {WIDTH}] encoder_hidden_states,
         {", ".join(pasts)}, bool[1] use_cache_branch)
        => (float[batch, tokens, {VOCABULARY}] logits, {", ".join(f"float[] {name}" for name in presents)}) {{
        logits, {", ".join(presents)} = If (use_cache_branch)
          <then_branch = {branch("then", True)}, else_branch = {branch("other", False)}>
      }}""")


def write_folder(folder, kind):
    """`kind` is "plain", "grouped" or "merged"."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"eos_token_id": END, "vocab_size": VOCABULARY}
    if kind == "grouped":
        decoder = {"filename": "model.onnx", "head_size": HEAD}
        document = {"model": settings | {"context_length": POSITIONS, "decoder": decoder}}
        (folder / "genai_config.json").write_text(json.dumps(document))
        onnx.save(grouped_decoder(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
        return folder
    settings["max_position_embeddings"] = POSITIONS
    if kind == "plain":
        onnx.save(plain_decoder(), folder / "model.onnx")
    else:
        settings |= {"is_encoder_decoder": True, "decoder_start_token_id": 3}
        onnx.save(encoder(), folder / "encoder_model.onnx")
        onnx.save(merged_decoder(), folder / "decoder_model_merged.onnx")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_tokenizer(folder):
    """Each id is a word: w0, w1, and so on, but for the template's."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{id}": id for id in range(3, END)} | {"user": 0, "assistant": 1, "system": 2, "<end>": END}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w3"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (
        "{% for message in messages %}{{ message.role }} {{ message.content }} {{ eos_token }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template}))
