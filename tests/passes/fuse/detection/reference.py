"""The box ops stated again as plain loops over numpy values, sharing no code with their bodies."""

from dataclasses import dataclass

import numpy as np

f32 = np.float32
LOWEST = np.finfo(f32).min


def rank_key(value):
    """Sorts best first with Python's stable sort: NaN, then descending."""
    return (0, 0) if value != value else (1, -value.item())


def passes(test, value, threshold):
    positive = {"none": True, "ge": value >= threshold, "gt": value > threshold}
    return (positive | {"not_lt": not value < threshold, "not_le": not value <= threshold})[test]


def corners(box):
    x1, y1, x2, y2 = box
    return np.array([min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)], f32)


def overlap(a, b):
    """IoU of two boxes with ordered corners, and 0 where ONNX Runtime sees none."""
    if np.isnan(a).any() or np.isnan(b).any():
        return 0
    width, height = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    if width <= 0 or height <= 0:
        return 0
    inner = width * height
    return inner / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - inner)


def greedy(boxes, scores, threshold, limit):
    kept = []
    for i in sorted(range(len(scores)), key=lambda i: rank_key(scores[i])):
        if len(kept) == limit:
            break
        if not any(overlap(boxes[i], boxes[j]) > f32(threshold) for j in kept):
            kept.append(i)
    return kept


def box_nms(op, boxes, scores, *rest):
    rest = list(rest)
    limit = min(op.max_per_class, max(rest.pop(0).item(), 0)) if op.max_input else op.max_per_class
    iou = np.clip(rest.pop(0).item(), 0, 1) if op.iou_input else op.iou_threshold
    threshold = f32(rest.pop(0).item() if op.score_input else op.score_threshold)
    images, classes, size = scores.shape
    counts = np.broadcast_to(rest.pop(0).ravel() if op.count_input else size, images)
    found = []
    for n, c in np.ndindex(images, classes):
        own, values = boxes[n].astype(f32), scores[n, c].astype(f32)
        if op.center_point_box:
            own = np.hstack([own[:, :2] - own[:, 2:] / 2, own[:, :2] + own[:, 2:] / 2])
        else:
            own = np.array([box if np.isnan(box).any() else corners(box) for box in own])
        live = range(size)[: max(counts[n], 0)]
        live = [i for i in live if passes(op.score_test, values[i], threshold)]
        found += [(n, c, live[i]) for i in greedy(own[live], values[live], iou, limit)]
    count = np.array(len(found), np.int32)
    if op.padded:
        found += [(0, 0, 0)] * (images * classes * min(op.max_per_class, size) - len(found))
    indices = np.array(found, np.int32 if op.int32_indices else np.int64).reshape(-1, 3)
    return [indices if op.class_column else indices[:, [0, 2]], count]


def large_top_k(op, x):
    def key(value):
        nan, negated = rank_key(value)
        return (nan, negated) if op.largest else (-nan, -negated)

    indices = np.zeros((*x.shape[:-1], min(op.k, x.shape[-1])), np.int64)
    for row in np.ndindex(x.shape[:-1]):
        indices[row] = sorted(range(x.shape[-1]), key=lambda i: key(x[row][i]))[: op.k]
    return [np.take_along_axis(x, indices, -1), indices]


@dataclass
class Row:
    level: int
    number: int
    raw: np.ndarray  # [C]
    boxes: np.ndarray  # [Q, 4]
    info: np.ndarray | None


def decode(op, anchor, delta, info):
    d = delta / f32(op.weights or 1) * f32(op.stds or 1) + f32(op.means or 0)
    box = d
    if op.coding != "none":
        center, size = anchor[:2], anchor[2:]
        if op.anchor_format != "center_size":
            size = anchor[2:] - anchor[:2] + f32(op.anchor_plus_one)
            center = anchor[:2] + size / 2
        if op.anchor_format == "midpoint":
            center = (anchor[:2] + anchor[2:]) / 2
        box = np.concatenate([center - d[:2] * size, center + d[2:] * size])
    if op.coding == "center_size":
        low, high = (-np.inf, np.inf, *op.size_clamp)[-2:]
        low = low if len(op.size_clamp) == 2 else -np.inf
        half = np.exp(np.clip(d[2:], f32(low), f32(high))) * size / 2
        middle = d[:2] * size + center
        box = np.concatenate([middle - half, middle + half])
    box = box - f32([0, 0, 1, 1]) * f32(op.corner_minus_one)
    if op.clip == "none":
        return box
    limit = info[[1, 0, 1, 0]] - f32(op.clip_minus_one)
    if op.clip == "image" and op.clip_limit_first:
        limit = np.maximum(limit, 0)
    return np.clip(box / limit, 0, 1) * limit if op.clip == "unit" else np.clip(box, 0, limit)


def large_enough(op, box, info):
    size = box[2:] - box[:2] + f32(op.size_plus_one)
    least = f32(op.min_size) * (info[2] if op.scale_min_size else f32(1))
    if op.center_inside and not (box[:2] + size / 2 < info[[1, 0]]).all():
        return False
    sides = [size.min()] if op.size_test.startswith("min_") else size
    return all(passes(op.size_test.removeprefix("min_"), side, least) for side in sides)


def read_rows(op, inputs):
    """For each image, every row of every level with its scores and decoded boxes."""
    levels = getattr(op, "levels", 1)
    rest = list(inputs)

    def take(there, many):
        return [rest.pop(0).astype(f32) if there else None for _ in range(many)]

    scores = take(getattr(op, "scores_input", True), levels)
    deltas = take(True, levels)
    anchors = take(not op.base_anchors and op.coding != "none", levels)
    (strides,) = take(op.base_anchors and not op.strides, 1)
    strides = f32(op.strides).reshape(-1, 2) if strides is None else strides
    sized = op.clip != "none" or op.center_inside or op.scale_min_size
    (info,) = take(sized and not op.image_size, 1)
    info = f32([op.image_size]) if info is None else info
    images = len(deltas[0])
    counts = np.broadcast_to(rest.pop(0).ravel(), images) if rest else [None] * images
    result = []
    for n in range(images):
        rows, own = [], info[n % len(info)]
        for level in range(levels):
            cells = level_cells(
                op, None if scores[level] is None else scores[level][n], deltas[level][n]
            )
            for r, (raw, delta, place) in enumerate(cells):
                if counts[n] is not None and r >= counts[n]:
                    break
                anchor = None
                if op.base_anchors:
                    anchor = grid_anchor(op, levels, level, place, strides[level])
                elif anchors[level] is not None:
                    given = anchors[level]
                    anchor = given[r] if given.ndim == 2 else given[n % len(given), r]
                boxes = np.array([decode(op, anchor, d, own) for d in delta.reshape(-1, 4)])
                rows.append(Row(level, len(rows), raw, boxes, own))
        result.append(rows)
    return result


def level_cells(op, scores, deltas):
    if op.layout == "rows":
        return [(None if scores is None else scores[r], d, None) for r, d in enumerate(deltas)]
    if op.layout == "channels_last":
        scores, deltas = (None if x is None else x.transpose(2, 0, 1) for x in (scores, deltas))
    if op.layout != "interleaved":
        deltas = deltas.reshape(len(deltas) // 4, 4, *deltas.shape[1:]).transpose(0, 2, 3, 1)
    places = list(np.ndindex(deltas.shape[:3]))
    if op.anchor_order == "hwa":
        places.sort(key=lambda p: (p[1], p[2], p[0]))
    cells = []
    for a, y, x in places:
        raw = None if scores is None else scores[:, y, x].reshape(len(deltas), -1)[a]
        cells.append((raw, deltas[a, y, x], (a, y, x)))
    return cells


def grid_anchor(op, levels, level, place, stride):
    a, y, x = place
    shift = (f32([x, y]) + f32(op.grid_offset)) * stride[::-1]
    far = f32([0, 0]) if op.anchor_format == "center_size" else shift
    return f32(op.base_anchors).reshape(levels, -1, 4)[level, a] + np.concatenate([shift, far])


def activate(op, raw):
    wide = raw.astype(np.float64)
    if op.activation == "sigmoid":
        return f32(1 / (1 + np.exp(-wide)))
    if op.activation == "softmax":
        powers = np.exp(wide - wide.max())
        return f32(powers / powers.sum())
    return raw


def stacked(images, width, shape, dtype, fill=0):
    result = np.full((len(images), width, *shape), fill, dtype)
    for n, items in enumerate(images):
        for i, item in enumerate(items):
            result[n, i] = item
    return result


def anchor_decode(op, *inputs):
    images = read_rows(op, inputs)
    width = len(images[0]) if images else int(np.prod(inputs[op.scores_input].shape[1:])) // 4
    boxes = stacked([[row.boxes[0] for row in rows] for rows in images], width, [4], f32)
    if not op.scores_input:
        return [boxes]
    scores = [
        [row.raw[0] if large_enough(op, row.boxes[0], row.info) else -np.inf for row in rows]
        for rows in images
    ]
    return [boxes, stacked(scores, width, [], f32)]


def top_k_decode(op, *inputs):
    def key(row):
        return rank_key(row.raw[0] if op.rank_logits else activate(op, row.raw)[0])

    best = [sorted(rows, key=key)[: op.top_n] for rows in read_rows(op, inputs)]
    scores = [
        [activate(op, r.raw) if large_enough(op, r.boxes[0], r.info) else LOWEST for r in rows]
        for rows in best
    ]
    boxes = [[row.boxes[0] for row in rows] for rows in best]
    return [stacked(scores, op.top_n, [1], f32, LOWEST), stacked(boxes, op.top_n, [4], f32)]


@dataclass
class Candidate:
    row: Row
    group: int
    score: np.float32
    box: np.ndarray

    @property
    def level(self):
        return self.row.level


def select(op, items, key):
    if op.pre_n:
        levels = [[item for item in items if item.level == level] for level in range(op.levels)]
        levels = [sorted(level, key=key)[: op.pre_n] for level in levels]
        for level, count in enumerate(op.level_pre_n):
            levels[level] = levels[level][: count or None]
        items = [item for level in levels for item in level]
    return sorted(items, key=key)[: op.merged_n] if op.merged_n else items


def by_score(op, items):
    return [c for c in items if passes(op.score_test, c.score, f32(op.score_threshold))]


def by_size(op, items):
    return [c for c in items if large_enough(op, c.box, c.row.info)]


def suppress(op, items, limit):
    step = f32(op.group_step)
    if not step:
        step = f32(max((v for c in items for v in c.box if v == v), default=0)) + f32(1)

    def seen(c):
        box = c.box + f32(c.group) * step if "offsets" in op.nms_groups else c.box
        box = box + f32([0, 0, 1, 1]) * f32(op.nms_plus_one)
        return box if np.isnan(box).any() else corners(box)

    groups = [sorted(items, key=lambda c: c.group * (op.nms_groups == "ordered_offsets"))]
    if op.nms_groups == "separate":
        groups = [[c for c in items if c.group == g] for g in sorted({c.group for c in items})]
    kept = []
    for group in groups:
        boxes, scores = [seen(c) for c in group], [c.score for c in group]
        most = min(op.max_per_group or limit, limit)
        kept += [group[i] for i in greedy(boxes, scores, op.iou_threshold, most)]
    return sorted(kept, key=lambda c: rank_key(c.score))[:limit]


def results(images, width, labelled):
    fields = [(lambda c: c.box, [4], f32), (lambda c: c.score, [], f32)]
    if labelled:
        fields += [(lambda c: c.group, [], np.int32), (lambda c: c.row.number, [], np.int32)]
    outputs = [
        stacked([[read(c) for c in kept] for kept in images], width, shape, dtype)
        for read, shape, dtype in fields
    ]
    return [*outputs, np.array([len(kept) for kept in images], np.int32)]


def region_proposals(op, *inputs):
    images = []
    for rows in read_rows(op, inputs):
        items = [Candidate(row, row.level, activate(op, row.raw)[0], row.boxes[0]) for row in rows]
        if op.filter_first:
            items = by_size(op, by_score(op, items))
        items = select(op, items, lambda c: rank_key(c.row.raw[0] if op.rank_logits else c.score))
        images.append(suppress(op, by_size(op, by_score(op, items)), op.post_n))
    return results(images, op.post_n, labelled=False)


def pairs(op, row):
    columns = list(range(len(row.raw)))
    columns = {"none": columns, "first": columns[1:], "last": columns[:-1]}[op.background]
    scores, boxes = activate(op, row.raw), row.boxes
    return [
        Candidate(row, c, scores[c], boxes[c if len(boxes) == len(scores) else i % len(boxes)])
        for i, c in enumerate(columns)
    ]


def box_detections(op, *inputs):
    images = []
    for rows in read_rows(op, inputs):
        if op.select == "rows":
            rows = select(op, rows, lambda row: min(rank_key(c.score) for c in pairs(op, row)))
        items = by_score(op, [c for row in rows for c in pairs(op, row)])
        if op.select == "pairs":
            items = select(op, items, lambda c: rank_key(c.score))
        images.append(suppress(op, by_size(op, items), op.max_detections))
    return results(images, op.max_detections, labelled=True)


STATEMENTS = {
    "AnchorDecode": anchor_decode,
    "BoxDetections": box_detections,
    "BoxNms": box_nms,
    "LargeTopK": large_top_k,
    "RegionProposals": region_proposals,
    "TopKDecode": top_k_decode,
}


def expected(op, inputs):
    with np.errstate(all="ignore"):
        return STATEMENTS[type(op).__name__](op, *inputs)
