"""Launches RoPE and attention."""

from dataclasses import dataclass, replace

from spurdog.compiler.backends.common.plan import PAGE, CacheLayout
from spurdog.compiler.backends.triton_gpu.candidates import attention_candidates
from spurdog.compiler.backends.triton_gpu.launch import UNUSED, Address, Launch, Size, ceil_div, launch
from spurdog.compiler.backends.triton_gpu.norms import add_norm
from spurdog.compiler.backends.triton_gpu.program import (
    Activations,
    Floats,
    Program,
    Tunable,
    lines_per_program,
)
from spurdog.compiler.backends.triton_gpu.tiles import Tile
from spurdog.core.recording import rope_names
from spurdog.core.spec import Attention, LatentAttention, Norm, Rope

SEGMENT = 256
"""Keys in a segment. The bits depend on it, and on `keys_per_block`."""


@dataclass(frozen=True)
class _Place:
    row_words: int
    group: int
    page_tokens: int = PAGE


def keys_per_block(attention: Attention) -> int:
    size = attention.padded_head_dim
    return 64 if size <= 128 else 32 if size <= 256 else 16


def _head_words(attention: Attention) -> int:
    return PAGE * attention.padded_head_dim // (2 if attention.latent_dim else 1)


def _result_size(attention: Attention) -> int:
    return attention.latent_dim or attention.padded_head_dim


def _shape(attention: Attention) -> Attention:
    """Without what its kernels don't read, so that more layers share them."""
    norm = attention.qk_norm if attention.qk_norm and attention.qk_norm.per_head else None
    source = None if attention.kv_source is None else 0
    return replace(attention, rope=None, qk_norm=norm, kv_source=source, qkv_bias=False, output_bias=False)


class AttentionLayers:
    def __init__(self, program: Program) -> None:
        self._program, spec = program, program.spec
        self.cache = CacheLayout.of(spec, _head_words)
        self.tile_rows = tuple(
            min(
                (
                    max(1, self._tiles(each)[1].rows * each.num_kv_heads // each.num_heads)
                    for _, each in group.layers
                ),
                default=1,
            )
            for group in spec.cache_groups
        )
        self.segment_bytes = max(
            (4 * each.num_heads * (_result_size(each) + 4) for _, each in spec.attentions), default=4
        )
        self._tables: dict[tuple[Rope, int], Address] = {}

    def queries(self, qkv: Floats, attention: Attention, layer: int) -> Address:
        """Applies the QK norms and RoPE, and writes the keys and values to the cache."""
        program, size, weights = (
            self._program,
            attention.padded_head_dim,
            self._program.weight("head_norms", layer),
        )
        if attention.qk_norm and not attention.qk_norm.per_head:
            for first, heads in ((0, attention.num_heads), (attention.num_heads, attention.num_keys)):
                part, norm = qkv.columns(first * size, heads * size), Norm(attention.qk_norm.eps)
                add_norm(
                    program,
                    heads * attention.head_dim,
                    part,
                    (norm, weights.plus(4 * first * size)),
                    total=part,
                )
        queries, (pool, page_size, place) = self._queries(attention), self._pool(layer)
        table = self._table(attention.rope, size) if attention.rope else UNUSED
        lines, each = program.rows * (attention.num_heads + 2 * attention.num_keys), lines_per_program(size)
        program.run(
            launch(
                "rope.rope_and_cache",
                (ceil_div(lines, each),),
                (qkv.address, table, weights, program.plan("rows"), queries, pool),
                (program.rows, qkv.parts, qkv.stride, page_size),
                A=replace(_shape(attention), sliding_window=None),
                ROTARY=bool(attention.rope),
                PLACE=place,
                PARTS=qkv.most_parts,
                HEADS=each,
            )
        )
        return queries

    def latent_queries(
        self, query: list[Floats], key: list[Floats], branch: LatentAttention, layer: int
    ) -> Address:
        """The same for latent attention. The query and the key each have a latent part and a rotary one."""
        program, attention = self._program, branch.absorbed
        queries, (pool, page_size, place) = self._queries(attention), self._pool(layer)
        table, each = (
            self._table(branch.rope, branch.rope_axis().padded),
            lines_per_program(_result_size(attention)),
        )
        common = table, program.weight("kv_latent_norm", layer), program.plan("rows")
        for (latent, rotary), out, heads, norm in (
            (query, queries, branch.num_heads, None),
            (key, pool, 1, branch.norm),
        ):
            program.run(
                launch(
                    "rope.latent_heads",
                    (ceil_div(program.rows * heads, each),),
                    (latent.address, rotary.address, *common, out),
                    (program.rows, latent.stride, rotary.stride, page_size),
                    A=_shape(attention),
                    NORM=norm,
                    RANK=branch.kv_rank,
                    PLACE=place,
                    HEADS=each,
                )
            )
        return queries

    def attend(
        self, queries: Address, qkv: Floats | None, attention: Attention, layer: int, target: Activations
    ) -> None:
        """A row that is alone in its span is cut into segments, so that it spreads over the card."""
        program, (pool, page_size, place) = self._program, self._pool(layer)
        heads, size = attention.num_heads + 2 * attention.num_keys, attention.padded_head_dim
        gates, stride = (qkv.address.plus(4 * heads * size), qkv.stride) if qkv else (UNUSED, 0)
        finishing, partials = (gates, program.weight("sinks", layer), target.address), Address("partials")
        shape = replace(_shape(attention), qk_norm=None, value_norm=None, query_scale=None, kv_source=None)
        constants = {"A": shape, "ROTATES": target.rotated}

        def over(kind: str, rows: int, tile: Tile, is_used: Size) -> Launch:
            programs, items = (
                -(-rows * attention.num_heads // attention.num_kv_heads // tile.rows),
                f"{kind}{place.group}",
            )
            return launch(
                "attention.attend",
                (program.counts[items] * (attention.num_kv_heads * programs) * is_used,),
                (
                    queries,
                    pool,
                    program.plan(items),
                    program.plan("tables"),
                    program.plan("extras"),
                    program.weight("relative_bias"),
                    *finishing,
                    partials,
                ),
                (page_size, stride),
                tile.warps,
                tile.stages,
                **constants,
                PLACE=replace(place, group=0),
                SEGMENT=SEGMENT,
                BY_SEGMENT=kind == "segments",
                PROGRAMS=programs,
                BM=tile.rows,
                BN=keys_per_block(attention),
            )

        by_segment, for_prompts = self._tiles(attention)
        choices, each = (
            program.choices(f"attention {size}", Tunable(by_segment, attention_candidates), program.rows),
            max(1, lines_per_program(size) // 2),
        )
        program.run(
            over("tiles", self.tile_rows[place.group], for_prompts, 1),
            *(over("segments", 1, tile, is_used) for tile, is_used in choices),
            launch(
                "attention.merge",
                (program.counts["merges"], ceil_div(attention.num_heads, each)),
                (partials, program.plan(f"merges{place.group}"), *finishing),
                (stride,),
                4,
                1,
                **constants,
                HEADS=each,
            ),
        )

    def _tiles(self, attention: Attention) -> tuple[list[Tile], Tile]:
        return self._program.tiles.for_attention(attention.padded_head_dim)

    def _queries(self, attention: Attention) -> Address:
        return self._program.section("queries", 2 * attention.num_heads * attention.padded_head_dim)

    def _pool(self, layer: int) -> tuple[Address, int, _Place]:
        """Where the layer starts in the first page, and a page's size in values."""
        group, start = self.cache.places[layer]
        return (
            Address(f"pool{group}", 4 * start),
            2 * self.cache.page_words[group],
            _Place(self._program.row_words, group),
        )

    def _table(self, rope: Rope, size: int) -> Address:
        """The first layer that needs it computes it."""
        program, rows = self._program, lines_per_program(4 * size)
        if (rope, size) not in self._tables:
            name = rope_names(program.spec)[rope]
            table = self._tables[rope, size] = program.floats(name, size).address
            program.run(
                launch(
                    "rope.rope_table",
                    (ceil_div(program.rows, rows),),
                    (program.weight(name), program.plan("extras" if rope.axes else "rows"), table),
                    (program.rows,),
                    ROW_WORDS=program.row_words,
                    PAIRS=len(rope.frequencies),
                    FACTOR=float(rope.attention_factor),
                    HAS_AXES=bool(rope.axes),
                    HALF=size // 2,
                    ROWS=rows,
                )
            )
        return self._tables[rope, size]
