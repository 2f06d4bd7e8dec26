"""LangChain, LlamaIndex and `datasets` on warpbook.faiss, and the real Faiss on their files: `make test-clients`."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

VECTORS = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)


def langchain(folder):
    from langchain_community.vectorstores import FAISS
    from langchain_core.embeddings import Embeddings

    class Lookup(Embeddings):
        def embed_documents(self, texts):
            return [self.embed_query(text) for text in texts]

        def embed_query(self, text):
            return VECTORS[int(text)].tolist()

    def store_of(rows, **options):
        return FAISS.from_texts([str(row) for row in rows], Lookup(), ids=[f"id{row}" for row in rows], **options)

    def best(store, row):
        return store.similarity_search(str(row), k=1)[0].page_content

    assert best(store_of(range(9), normalize_L2=True), 4) == "4"
    assert best(store_of(range(9), distance_strategy="MAX_INNER_PRODUCT"), 4) == "4"
    store = store_of(range(100))
    store.add_texts([str(row) for row in range(100, 200)])
    store.merge_from(store_of(range(200, 300)))
    store.delete(["id0", "id7"])
    assert best(store, 7) != "7" and len(store.similarity_search("8", k=999)) == 298
    assert store.max_marginal_relevance_search("250", k=3)[0].page_content == "250"
    store.save_local(folder)
    trusted = {"allow_dangerous_deserialization": True}  # we have just written both
    assert best(FAISS.load_local(folder, Lookup(), **trusted), 250) == "250"
    assert best(FAISS.deserialize_from_bytes(store.serialize_to_bytes(), Lookup(), **trusted), 250) == "250"
    return {folder / "index.faiss": (298, 248)}


def llama_index(folder):
    import faiss
    from llama_index.core.schema import TextNode
    from llama_index.core.vector_stores.types import VectorStoreQuery
    from llama_index.vector_stores.faiss import FaissMapVectorStore, FaissVectorStore

    def best(store, row):
        return store.query(VectorStoreQuery(VECTORS[row].tolist(), similarity_top_k=1)).ids[0]

    nodes = [TextNode(id_=f"id{row}", embedding=vector.tolist()) for row, vector in enumerate(VECTORS)]
    plain, mapped = (
        FaissVectorStore(faiss.IndexFlatL2(16)),
        FaissMapVectorStore(faiss.IndexIDMap2(faiss.IndexFlatL2(16))),
    )
    plain.add(nodes)
    mapped.add(nodes)
    mapped.delete_nodes(["id0", "id7"])
    assert (best(plain, 7), best(mapped, 8)) == ("7", "id8") and best(mapped, 7) != "id7"
    plain.persist(str(folder / "plain/store"))
    mapped.persist(str(folder / "mapped/store"))
    assert best(FaissVectorStore.from_persist_path(str(folder / "plain/store")), 250) == "250"
    assert best(FaissMapVectorStore.from_persist_path(str(folder / "mapped/store")), 250) == "id250"
    return {folder / "plain/store": (300, 250), folder / "mapped/store": (298, 250)}


def datasets(folder):
    import faiss
    from datasets import Dataset

    files, rows = {}, Dataset.from_dict({"row": range(300), "embedding": VECTORS})
    for name, options in {
        "flat": {"faiss_verbose": True},
        "product": {"metric_type": faiss.METRIC_INNER_PRODUCT, "device": 0},
        "lists": {"string_factory": "IVF4,SQ8", "train_size": 300, "device": -1},
        "rotated": {"string_factory": "OPQ4,IVF4,PQ4,RFlat", "train_size": 300, "device": [0]},
    }.items():
        rows.add_faiss_index("embedding", name, **options)
        assert rows.get_nearest_examples(name, VECTORS[250], k=1).examples["row"] == [250]
        rows.save_faiss_index(name, folder / name)
        rows.drop_index(name)
        rows.load_faiss_index(name, folder / name, device=options.get("device"))
        assert rows.search_batch(name, VECTORS[250:251], k=1).total_indices.tolist() == [[250]]
        files[folder / name] = (300, 250)
    return files


CLIENTS = {"langchain_community": langchain, "llama_index": llama_index, "datasets": datasets}


@pytest.mark.parametrize("package", CLIENTS)
def test_a_client_adds_searches_deletes_saves_and_reloads(real, tmp_path, package):
    if not ((spec := importlib.util.find_spec(package)) and (spec.origin or package == "llama_index")):
        pytest.skip(f"needs {package}: run `make test-clients`")
    subprocess.run([sys.executable, "-P", __file__, package, tmp_path], check=True)  # this process has the real Faiss
    for path, (count, id_of_row_250) in json.loads((tmp_path / "written.json").read_text()).items():
        index = real.read_index(path)
        assert (index.ntotal, index.search(VECTORS[250:251], 1)[1][0, 0]) == (count, id_of_row_250)


if __name__ == "__main__":
    import warpbook.faiss

    warpbook.faiss.install()
    files = CLIENTS[sys.argv[1]](folder := Path(sys.argv[2]))
    assert sys.modules["faiss"] is warpbook.faiss
    (folder / "written.json").write_text(json.dumps({str(path): expected for path, expected in files.items()}))
