"""The usual way from an adapter to two sizes of GGUF: quantized.py ADAPTER OUT

It merges with peft, writes 16 bits, and runs llama-quantize twice. llama.cpp's converter is not a package, so this
writes the tensors with the gguf library, and no tokenizer. That errs in the script's favour.
"""

import subprocess
import sys
from pathlib import Path

import gguf
import peft
import transformers

adapter, out = sys.argv[1], Path(sys.argv[2])
base = transformers.AutoModelForCausalLM.from_pretrained(
    peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
)
model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
model.save_pretrained(out)

config, writer = model.config, gguf.GGUFWriter(out / "f16.gguf", "llama")
writer.add_block_count(config.num_hidden_layers)
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for name, weight in model.state_dict().items():
    writer.add_tensor(
        names.get_name(name, (".weight",)), (weight.half() if weight.ndim > 1 else weight.float()).numpy()
    )
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
for kind in ("Q8_0", "Q4_K_M"):
    subprocess.run(["llama-quantize", out / "f16.gguf", out / f"{kind}.gguf", kind], check=True)
