"""An object of every public class that can be pickled."""

import numpy as np
import pytest

import warpbook as wb


def every_class():
    """By the class's public name. Most have been used, so that they hold all that they ever do."""
    import torch

    import warpbook.torch
    from warpbook import bench, faiss

    x = np.random.default_rng(0).standard_normal((300, 4), np.float32)

    def filled(index):
        if hasattr(index, "train"):
            index.train(x)
        index.add_with_ids(x[:9], np.arange(9)) if isinstance(index, faiss.IndexIDMap) else index.add(x[:9])
        return index

    def trained(learner, *others):
        learner.train(x, *others)
        return learner

    def flat():
        return faiss.IndexFlatL2(4)

    some, reader, writer = faiss.IDSelectorRange(1, 5), faiss.VectorIOReader(), faiss.VectorIOWriter()
    faiss.write_index(flat(), writer)
    pq = filled(faiss.IndexIVFPQ(flat(), 4, 2, 2, 4))
    objects = [
        wb.EmbeddingTables([(wb.quantize_rowwise(x[:9], 8, device="cpu"), 8)], device="cpu"),
        filled(wb.FlatIndex(4, device="cpu")),
        filled(wb.IVFIndex(4, 2, storage="int8", device="cpu")),
        filled(wb.IVFPQIndex(4, 2, 2, 4, device="cpu")),
        wb.GemmPlan(wb.Geometry(2, 2, 2), device="cpu"),
        wb.Geometry(2, 2, 2),
        wb.IdSet([3, 5]),
        wb.SortedIndex([1, 2, 3], device="cpu"),
        warpbook.torch.QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag.from_pretrained(torch.tensor(x[:9])), 8),
        warpbook.torch.QuantizedEmbedding(9, 8),
        bench.Skip("why"),
        bench.Work(bytes=1),
        bench.Wrong("why"),
        *map(filled, [faiss.IndexFlat(4), faiss.IndexFlatIP(4), flat(), faiss.IndexRefineFlat(flat())]),
        *map(filled, [faiss.IndexIDMap(flat()), faiss.IndexIDMap2(flat()), faiss.IndexIVFFlat(flat(), 4, 2)]),
        pq,
        pq.pq,
        pq.invlists,
        faiss.Vector([1], np.int64),
        filled(faiss.IndexIVFScalarQuantizer(flat(), 4, 2, faiss.ScalarQuantizer.QT_8bit)),
        filled(faiss.IndexPreTransform(faiss.NormalizationTransform(4), flat())),
        trained(faiss.Clustering(4, 2), flat()),
        trained(faiss.Kmeans(4, 2)),
        trained(faiss.OPQMatrix(4, 2)),
        trained(faiss.PCAMatrix(4, 2)),
        trained(faiss.RandomRotationMatrix(4, 4)),
        faiss.RaBitQuantizer(4),
        faiss.LinearTransform(4, 4),
        faiss.NormalizationTransform(4),
        faiss.ScalarQuantizer(4, faiss.ScalarQuantizer.QT_8bit),
        *(kind(some, some) for kind in (faiss.IDSelectorAnd, faiss.IDSelectorOr, faiss.IDSelectorXOr)),
        *(kind(np.int64([3, 5])) for kind in (faiss.IDSelectorArray, faiss.IDSelectorBatch)),
        faiss.IDSelectorBitmap(np.uint8([5])),
        faiss.IDSelectorNot(some),
        faiss.PyCallbackIDSelector(bool),
        faiss.SearchParametersIVF(nprobe=3, sel=some),
        faiss.BufferedIOReader(reader),
        faiss.BufferedIOWriter(writer),
        some,
        reader,
        writer,
    ]
    return {type(each).__name__: each for each in objects}


@pytest.fixture(scope="module")
def examples():
    pytest.importorskip("torch")
    return every_class()
