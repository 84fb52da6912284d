"""The usual way from an adapter to two sizes of GGUF: quantized.py ADAPTER BASE OUT

It merges with peft, writes 16 bits, computes an importance matrix on hubtool's text, and runs llama-quantize twice.
llama.cpp's converter does not know the benchmark's tokenizer, so this writes the file with the gguf library.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import peft
import transformers

adapter, with_tokenizer, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
text = Path(__file__).parents[2] / "hubtool/formats/gguf/calibration.txt"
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
bpe = json.loads((with_tokenizer / "tokenizer.json").read_text("utf-8"))["model"]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("gpt-2")
writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for name, weight in model.state_dict().items():
    writer.add_tensor(
        names.get_name(name, (".weight",)), (weight.half() if weight.ndim > 1 else weight.float()).numpy()
    )
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
floats, imatrix = out / "f16.gguf", out / "imatrix.gguf"
subprocess.run(["llama-imatrix", "-m", floats, "-f", text, "-o", imatrix, "--chunks", "4", "--no-ppl"], check=True)
subprocess.run(["llama-quantize", floats, out / "Q8_0.gguf", "Q8_0"], check=True)
subprocess.run(["llama-quantize", "--imatrix", imatrix, floats, out / "Q4_K_M.gguf", "Q4_K_M"], check=True)
