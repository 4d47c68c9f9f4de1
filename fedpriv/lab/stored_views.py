"""The views that a run recorded, as a safetensors file, and back."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import State
from fedpriv.attacks.views import Sighting, Watch
from fedpriv.errors import InputError
from fedpriv.lab.recorder import Transcript
from fedpriv.lab.subject import Kept

FORMAT = 1


def views_bytes(kept: Kept, run_id: str, room: int) -> bytes | None:
    """Returns None if there is nothing to store. References are stored if they fit in `room`."""
    arrays: State = {}
    models: dict[int, str] = {}
    transcripts = []
    for watch, transcript in kept.transcripts.items():
        sightings = []
        for seen in transcript.sightings:
            model = models.setdefault(id(seen.model), f"model/{len(models)}")
            update = f"update/{len(arrays)}"
            arrays |= {model: seen.model, update: seen.update}
            sightings.append(vars(seen) | {"model": model, "update": update})
        transcripts.append({"watch": asdict(watch), "cut": transcript.is_cut, "seen": sightings})
    for unit, references in kept.references.items():
        if references and (size := sum(weights.nbytes for weights in references)) <= room:
            arrays[f"references/{unit}"], room = np.stack(references), room - size
    if not (arrays or transcripts):
        return None
    # One key, because the library writes several in any order.
    index = json.dumps({"format": FORMAT, "run": run_id, "transcripts": transcripts})
    return safetensors_numpy.save(arrays, metadata={"index": index})


def read_views(path: Path, run_id: str) -> Kept:
    kept = Kept()
    try:
        with safe_open(path, "numpy") as file:
            index = json.loads(file.metadata()["index"])
        if index["format"] != FORMAT:
            raise ValueError(f"it has format {index['format']}, and this fedpriv reads {FORMAT}")
        if index["run"] != run_id:
            raise ValueError("they are another run's")
        arrays = safetensors_numpy.load_file(path)
        for stored in index["transcripts"]:
            sightings = [
                Sighting(
                    **seen
                    | {key: arrays[seen[key]] for key in ("model", "update")}
                    | {"clients": tuple(seen["clients"])}
                )
                for seen in stored["seen"]
            ]
            kept.transcripts[Watch(**stored["watch"])] = Transcript(sightings, stored["cut"])
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as this run's views: {error}. Restore it, or add --replay."
        ) from error
    for unit in ("record", "client"):
        if (references := arrays.get(f"references/{unit}")) is not None:
            kept.references[unit] = list(references)
    return kept
