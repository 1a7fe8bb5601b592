"""Shrinks work that no job option sets: the drawing of class pictures."""

from tinct_core.engine.inference import class_images
from tinct_core.engine.inference.sampling import denoise


def denoise_in_two_steps(family, text, device, size, sampling, seed):
    return denoise(family, text, device, size, sampling._replace(steps=2), seed)


def install():
    """Applies to this process and its forks. The engines that a worker or a command starts do the full work."""
    class_images.denoise = denoise_in_two_steps
