"""From `model.config` or `model.pretrained` to the complete, checked fields of a transformers config."""

import dataclasses
import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from manyhead.conf.errors import Refusal, did_you_mean, refuse_any
from manyhead.conf.families import LLAMA_ALIASES
from manyhead.records.files import read_json

# These say where a config came from, or what code came with it, and not what the model computes.
PROVENANCE = {"_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"}
# Older spellings, which transformers folds into rope_parameters.
ROPE_FIELDS = {"rope_theta", "rope_scaling", "partial_rotary_factor"}


def transformers_config(fields: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**deepcopy(fields))


def pretrained_fields(folder: Path) -> dict[str, Any]:
    try:
        fields = read_json(folder / "config.json")
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {folder}/config.json: {error}. Give a Hugging Face model's folder.") from error
    if "quantization_config" in fields:
        raise Refusal(f"The weights in {folder} are quantised, which cannot be trained. Give the unquantised model.")
    if fields.get("model_type") in LLAMA_ALIASES:
        fields["model_type"] = "llama"
    return fields


def completed(base: dict[str, Any], changes: dict[str, Any], key: str) -> dict[str, Any]:
    """Every field of the config, so that the frozen copy does not depend on the library's defaults.

    `changes` are a person's, given under `key`. transformers would accept a misspelt one, and ignore it.
    """
    fields = base | changes
    model_type = fields.get("model_type")
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = did_you_mean(str(model_type), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise Refusal(f"model_type {model_type!r} is no causal language model of transformers.{hint or ' Try llama.'}")

    defaults = AutoConfig.for_model(model_type)
    known = {*(field.name for field in dataclasses.fields(defaults)), *defaults.to_dict(), *defaults.attribute_map}
    known |= {*base, *(ROPE_FIELDS if "rope_parameters" in known else ())}
    refuse_any(
        f"{key}.{name} is no field of a {model_type} config.{did_you_mean(name, known) or ' Remove it.'}"
        for name in changes
        if name not in known
    )
    if "rope_theta" in changes and fields.get("rope_parameters"):  # the newer spelling would win
        fields["rope_parameters"] = {**fields["rope_parameters"], "rope_theta": changes["rope_theta"]}
    try:
        config = transformers_config({name: value for name, value in fields.items() if name not in PROVENANCE})
    except Exception as error:  # its validators raise classes of their own
        raise Refusal(f"{key} does not describe a {model_type} model: {' '.join(str(error).split())}") from error
    whole = json.loads(json.dumps(config.to_dict()))
    return {name: value for name, value in whole.items() if name not in PROVENANCE}
