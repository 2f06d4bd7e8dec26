# conda env create -f environment.yml && conda activate warpbook && warpbook run
# conda picks the CuPy build and CUDA libraries that match the driver. Without a GPU, warpbook runs on the CPU.
name: warpbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cupy>=14.2
  - cuda-bindings
  - cuda-cudart-dev
  - dask-core>=2025.1
  - distributed
  - h5py>=3.11
  - ipykernel>=6.29
  - ipywidgets>=8
  - jinja2>=3.1
  - jupyterlab>=4
  - matplotlib-base>=3.9
  - nbformat>=5.10
  - numpy>=2.0
  - nvidia-ml-py>=12
  - pandas>=2.2.2
  - papermill>=2.6
  - psutil>=5.9
  - pyarrow>=16
  - pydantic>=2.7
  - pyyaml>=6
  - tqdm>=4.66
  - typer>=0.16
  - pip
  - pip:
      - cuda-core==1.2.* # later ones can need newer bindings than conda has installed
      - --editable .
