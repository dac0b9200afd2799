import sys

import pandas as pd
import sentence_transformers as st
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

data, out = sys.argv[1:]
train, test = (pd.read_csv(f"{data}/{name}.csv") for name in ("train", "test"))
model = st.SentenceTransformer(f"{data}/torch")
# The default would also time its checkpoints.
arguments = st.SentenceTransformerTrainingArguments(out, save_strategy="no")
loss = MultipleNegativesRankingLoss(model)
st.SentenceTransformerTrainer(model, arguments, Dataset.from_pandas(train), loss=loss).train()
model.save(out)
scores = model.encode(list(test.question)) @ model.encode(list(test.answer)).T
print(((scores >= scores.diagonal()[:, None]).sum(1) <= 10).mean())
