import sys

import pandas as pd
import transformers as hf
from datasets import Dataset

data, out = sys.argv[1:]
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(f"{data}/torch")
train, test = (
    Dataset.from_pandas(pd.read_csv(f"{data}/{name}.csv")).map(
        lambda rows: tokenizer(rows["text"], truncation=True), batched=True
    )
    for name in ("train", "test")
)
classes = max(train["label"]) + 1
model = hf.AutoModelForSequenceClassification.from_pretrained(f"{data}/torch", num_labels=classes)
# The default would also time its checkpoints.
arguments = hf.TrainingArguments(out, save_strategy="no")
trainer = hf.Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
trainer.train()
trainer.save_model()
found = trainer.predict(test)
print((found.predictions.argmax(1) == found.label_ids).mean())
