"""The first role. It is apart from smolvlm.py so that its runner does not import torch."""

from disagg_transfer import Job, Route, Spread


def split(job: Job) -> Route:
    pictures = job.inputs.get("pictures", [])
    return Route(
        {
            "vision": Spread([{"picture": picture} for picture in pictures]),  # an empty one skips the role
            "text": {"question": job.inputs["question"], "pictures": len(pictures)},
        }
    )
