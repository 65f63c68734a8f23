"""The image pipelines in Halide, whose axes run the other way. Each gives its result and its schedule."""

from pathlib import Path

import halide as hl
import numpy as np

from benchmarks._pipelines import GAUSS

x, y, c, strip, row = map(hl.Var, ("x", "y", "c", "strip", "row"))
AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")


def stage(value, *axes):
    made = hl.Func()
    made[axes or (x, y)] = value
    return made


def slide(out, lanes, *producers):
    """Strips in parallel, down which a few rows of each producer slide."""
    out.split(y, strip, row, 32).parallel(strip).vectorize(x, lanes)
    for each in producers:
        each.store_at(out, strip).compute_at(out, row).vectorize(x, lanes)


def luma(image):
    return stage(hl.f32(0.299) * image[x, y, 0] + hl.f32(0.587) * image[x, y, 1] + hl.f32(0.114) * image[x, y, 2])


def blur(image):
    across = stage((image[x, y] + image[x + 1, y] + image[x + 2, y]) / 3)
    out = stage((across[x, y] + across[x, y + 1] + across[x, y + 2]) / 3)
    return out, lambda lanes: slide(out, 2 * lanes, across)


def unsharp(image):
    gray = luma(hl.BoundaryConditions.repeat_edge(image))
    down = stage(sum(hl.f32(weight) * gray[x, y + at - 3] for at, weight in enumerate(GAUSS)))
    blurred = sum(hl.f32(weight) * down[x + at - 3, y] for at, weight in enumerate(GAUSS))
    ratio = stage((2 * gray[x, y] - blurred) / gray[x, y])
    out = stage(image[x, y, c] * ratio[x, y], x, y, c)

    def schedule(lanes):
        out.reorder(x, c, y)
        slide(out, lanes, gray, down, ratio)

    return out, schedule


def harris(image):
    g, twelfth = luma(image), hl.f32(1 / 12)
    dx = g[x + 2, y] - g[x, y] + 2 * (g[x + 2, y + 1] - g[x, y + 1]) + g[x + 2, y + 2] - g[x, y + 2]
    dy = g[x, y + 2] - g[x, y] + 2 * (g[x + 1, y + 2] - g[x + 1, y]) + g[x + 2, y + 2] - g[x + 2, y]
    dx, dy = stage(dx * twelfth), stage(dy * twelfth)
    products = (stage(a[x, y] * b[x, y]) for a, b in ((dx, dx), (dy, dy), (dx, dy)))
    xx, yy, xy = (sum(each[x + i, y + j] for j in range(3) for i in range(3)) for each in products)
    out = stage(xx * yy - xy * xy - hl.f32(0.04) * (xx + yy) * (xx + yy))

    def schedule(lanes):
        slide(out, lanes, g, dx, dy)
        dx.compute_with(dy, x)

    return out, schedule


def enhance(photo):
    photo.dim(0).set_bounds(0, 3).dim(1).set_stride(3)
    edged = hl.BoundaryConditions.repeat_edge(photo)
    bright = stage(sum(weight * hl.u16(edged[at, x, y]) for at, weight in enumerate((77, 150, 29))) >> 8)
    across = stage(bright[x - 1, y] + 2 * bright[x, y] + bright[x + 1, y])
    own, smooth = hl.i16(bright[x, y]), hl.i16((across[x, y - 1] + 2 * across[x, y] + across[x, y + 1] + 8) >> 4)
    out = stage(hl.u8(hl.clamp(2 * own - smooth + (hl.i16(photo[c, x, y]) - own) * 5 / 4, 0, 255)), c, x, y)
    out.output_buffer().dim(0).set_bounds(0, 3).dim(1).set_stride(3)

    def schedule(lanes):
        out.bound(c, 0, 3).unroll(c)
        slide(out, 2 * lanes, bright, across)

    return out, schedule


def compiled(name, image, like, scheduler=None):
    """A function that fills and returns an array `like` the result. With no `scheduler`, the schedule is by hand."""
    source, result, target = hl.Buffer(image), np.empty_like(like), hl.get_jit_target_from_environment()
    parameter = hl.ImageParam(source.type(), image.ndim)
    # The autoschedulers round their tiles up, past the image.
    is_edged = scheduler and name == "harris"
    out, schedule = globals()[name](hl.BoundaryConditions.repeat_edge(parameter) if is_edged else parameter)
    pipeline = hl.Pipeline(out)
    for each, shape in ((parameter, image.shape), (out.output_buffer(), like.shape)):
        for axis, size in enumerate(shape[::-1]):
            each.dim(axis).set_bounds(0, size)
    if scheduler:
        hl.load_plugin(str(next(Path(hl.__file__).parent.glob(f"*/*autoschedule_{scheduler.lower()}.*"))))
        for each, shape in ((parameter, image.shape), (out, like.shape)):
            each.set_estimates([hl.Range(0, size) for size in shape[::-1]])
        pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, {"parallelism": "8"}))
    else:
        schedule(target.natural_vector_size(hl.Float(32)))
    call, filled = pipeline.compile_to_callable([parameter], target), hl.Buffer(result)

    def run():
        call(source, filled)
        return result

    return run
