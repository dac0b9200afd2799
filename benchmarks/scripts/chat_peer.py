import json
import sys
from pathlib import Path

import peft
import transformers as hf

data, out = sys.argv[1:]
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(f"{data}/torch")


def encoded(chat):
    asked = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
    # A line break follows the token that ends the answer.
    ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]
    return {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}


train, test = (
    [*map(encoded, json.loads(Path(data, f"{name}.json").read_bytes()))]
    for name in ("train", "test")
)
# By default it would train in the file's bfloat16.
base = hf.AutoModelForCausalLM.from_pretrained(f"{data}/torch", dtype="float32")
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
# The default would also time its checkpoints.
arguments = hf.TrainingArguments(out, save_strategy="no")
trainer = hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), train)
trainer.train()
loss = trainer.evaluate(test)["eval_loss"]
model.merge_and_unload().save_pretrained(out)
tokenizer.save_pretrained(out)
print(-loss)
