"""Rewrites: rules that make a node cheaper, or unnecessary. Each looks at one node, and never edits another.

The only state that they keep is in stand-ins: see specialize/lists.py.
"""

from tailrace.executor.compiler.rewrites import (
    arithmetic,
    attention,
    bags,
    concats,
    lists,
    projections,
    ragged_lists,
    ranges,
    recurrence,
    resampling,
    retrieval,
    strings,
    tables,
    tensor_arrays,
    variables,
    views,
)
from tailrace.executor.compiler.specialize.specializer import Rule

# An op's rules are tried in this order.
_ORDER = [
    arithmetic.times_one, arithmetic.absorb_padding, arithmetic.skip_padding,
    attention.fuse_attention,
    bags.look_up_directly, bags.sum_from_table, bags.scatter_from_table, bags.reduce_from_table,
    bags.repeat_without_tiling, bags.count_filled_rows, bags.stay_on_gpu,
    concats.slice_parts, concats.rejoin_parts, concats.multiply_parts, concats.gather_before_transposing,
    concats.slice_before_gathering, concats.grow_in_place,
    ragged_lists.reserve, ragged_lists.from_rows, ragged_lists.set_row, ragged_lists.get_row,
    ragged_lists.all_rows, ragged_lists.unwrap,
    lists.reserve, lists.from_tensor, lists.split, lists.scatter, lists.set_item, lists.push, lists.pop,
    lists.resize, lists.length, lists.element_shape, lists.get_item, lists.stack, lists.concat,
    lists.zeros_like, lists.add,
    projections.merge_projections,
    ranges.count_floats, recurrence.as_loop, recurrence.loop_over_blocks,
    resampling.count_taps_in_run, resampling.convert_only_sampled_pixels,
    retrieval.select_from_product, retrieval.find_largest_in_product,
    tensor_arrays.create, tensor_arrays.size, tensor_arrays.write, tensor_arrays.split, tensor_arrays.read,
    tensor_arrays.concat, tensor_arrays.close,
    strings.compare, strings.add, strings.replace, strings.split_at_characters,
    tables.open_table, tables.find, tables.size, tables.wordpiece,
    variables.find_variable, variables.freeze_variable, variables.gather_frozen, variables.gather_assigned,
    views.follow_counter, views.compose_views, views.transpose_afterwards, views.compute_only_kept_rows,
    views.take_at_known_place, views.take_everything, views.take_from_view,
    views.skip_copy, views.scan_once,
]  # fmt: skip

RULES: dict[str, list[Rule]] = {}
for _rule in _ORDER:
    for _op in _rule.ops:
        RULES.setdefault(_op, []).append(_rule)
