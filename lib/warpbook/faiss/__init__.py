"""Faiss's names on warpbook's indexes: `import warpbook.faiss as faiss`. It does not need Faiss."""

# ruff: noqa: F401
import inspect
import sys
import typing
import warnings

from warpbook import released
from warpbook.faiss import conventions
from warpbook.faiss.base import Index
from warpbook.faiss.binary import (
    IndexBinary,
    IndexBinaryFlat,
    IndexBinaryIDMap,
    IndexBinaryIDMap2,
    index_binary_factory,
    knn_hamming,
)
from warpbook.faiss.clustering import Clustering, ClusteringParameters, Kmeans
from warpbook.faiss.coded import IndexPQ, IndexScalarQuantizer
from warpbook.faiss.conventions import (
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    Objects,
    Vector,
    copy_array_to_vector,
    rev_swig_ptr,
    swig_ptr,
    vector_to_array,
)
from warpbook.faiss.factory import (
    ParameterSpace,
    downcast_index,
    extract_index_ivf,
    index_factory,
    try_extract_index_ivf,
)
from warpbook.faiss.files import (
    IO_FLAG_MMAP,
    IO_FLAG_MMAP_IFC,
    IO_FLAG_ONDISK_SAME_DIR,
    IO_FLAG_READ_ONLY,
    IO_FLAG_SKIP_PRECOMPUTE_TABLE,
    clone_index,
    deserialize_index,
    deserialize_index_binary,
    read_index,
    read_index_binary,
    serialize_index,
    serialize_index_binary,
    write_index,
    write_index_binary,
)
from warpbook.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from warpbook.faiss.functions import (
    eval_intersection,
    knn,
    normalize_L2,
    omp_get_max_threads,
    omp_set_num_threads,
    pairwise_distances,
    rand,
    randn,
)
from warpbook.faiss.gpu import (
    GpuClonerOptions,
    GpuMultipleClonerOptions,
    index_cpu_to_all_gpus,
    index_cpu_to_gpu,
    index_cpu_to_gpu_multiple_py,
    index_cpu_to_gpus_list,
    index_gpu_to_cpu,
    knn_gpu,
    pairwise_distance_gpu,
)
from warpbook.faiss.gpu_indexes import (
    INDICES_32_BIT,
    INDICES_64_BIT,
    INDICES_CPU,
    INDICES_IVF,
    GpuIndex,
    GpuIndexBinaryFlat,
    GpuIndexConfig,
    GpuIndexFlat,
    GpuIndexFlatConfig,
    GpuIndexFlatIP,
    GpuIndexFlatL2,
    GpuIndexIVF,
    GpuIndexIVFConfig,
    GpuIndexIVFFlat,
    GpuIndexIVFFlatConfig,
    GpuIndexIVFPQ,
    GpuIndexIVFPQConfig,
    GpuIndexIVFScalarQuantizer,
    GpuIndexIVFScalarQuantizerConfig,
    StandardGpuResources,
    get_num_gpus,
)
from warpbook.faiss.ivf import (
    DirectMap,
    IndexIVF,
    IndexIVFFlat,
    IndexIVFPQ,
    IndexIVFScalarQuantizer,
    InvertedLists,
    ProductQuantizer,
    ScalarQuantizer,
)
from warpbook.faiss.pca import PCAMatrix
from warpbook.faiss.rabitq import IndexIVFRaBitQ, IVFRaBitQSearchParameters, RaBitQuantizer, RandomRotationMatrix
from warpbook.faiss.selectors import (
    IDSelector,
    IDSelectorAll,
    IDSelectorAnd,
    IDSelectorArray,
    IDSelectorBatch,
    IDSelectorBitmap,
    IDSelectorNot,
    IDSelectorOr,
    IDSelectorRange,
    IDSelectorXOr,
    IndexRefineSearchParameters,
    PyCallbackIDSelector,
    SearchParameters,
    SearchParametersIVF,
)
from warpbook.faiss.streams import (
    BufferedIOReader,
    BufferedIOWriter,
    FileIOReader,
    FileIOWriter,
    IOReader,
    IOWriter,
    PyCallbackIOReader,
    PyCallbackIOWriter,
    VectorIOReader,
    VectorIOWriter,
)
from warpbook.faiss.transforms import LinearTransform, NormalizationTransform, OPQMatrix, VectorTransform
from warpbook.faiss.wrappers import IndexIDMap, IndexIDMap2, IndexPreTransform, IndexRefineFlat

__version__ = "1.16.1"  # of the Faiss whose behaviour this follows; other libraries compare it

# Faiss's second names for the same things.
GpuIndexBinaryFlatConfig = GpuIndexConfig
GpuParameterSpace = ParameterSpace
IVFSearchParameters = SearchParametersIVF
clone_binary_index = clone_index
downcast_IndexBinary = downcast_VectorTransform = downcast_index
index_binary_cpu_to_gpu = index_cpu_to_gpu
index_binary_gpu_to_cpu = index_gpu_to_cpu
vector_float_to_array = vector_to_array

# Faiss's pickles name one of these modules, after the processor that they were made on.
_BUILDS = ("swigfaiss", "swigfaiss_avx2", "swigfaiss_avx512", "swigfaiss_avx512_spr", "swigfaiss_sve")
# Where spelling would point to the wrong thing. The first that matches counts.
_NEAREST = {
    r"^(Gpu)?IndexBinary": "IndexBinaryFlat, which is exact and on a GPU quick",
    r"HNSW|NSG|NNDescent|Cagra|SVS": f"IndexFlatL2, which is exact and on a GPU quick, or {conventions.NO_GRAPHS}",
    r"^Index(Shards|Replicas)": "one index on one GPU, or warpbook.cluster",
    r"^IndexLSH": "IndexBinaryFlat over np.packbits(x > 0, axis=1)",
    r"^Index.*RaBitQ": "IndexIVFRaBitQ, which may have one list",
    r"^ITQ": "RandomRotationMatrix or OPQMatrix",
    r"^SearchParameters": "SearchParametersIVF",
    r"^contrib$": "`import faiss.contrib.torch_utils`",
    r"^METRIC_": "METRIC_L2 or METRIC_INNER_PRODUCT",
}


def install() -> None:
    """Makes `import faiss` give this module from now on, also inside other libraries. Call it before importing them.

    If the real Faiss has been imported already, it only warns.
    """
    module = sys.modules[__name__]
    if sys.modules.get("faiss") not in (None, module):
        warnings.warn("faiss is already imported, so warpbook.faiss.install() has changed nothing", stacklevel=2)
        return
    sys.modules.update(dict.fromkeys(["faiss", *(f"faiss.{build}" for build in _BUILDS)], module))


def __getattr__(name: str) -> typing.Any:
    if name in _BUILDS:
        return sys.modules[__name__]
    raise conventions.unknown_name("faiss", name, __all__, _NEAREST)


__all__ = [name for name, value in globals().items() if name[0] != "_" and not inspect.ismodule(value)]
released.publish(globals())
