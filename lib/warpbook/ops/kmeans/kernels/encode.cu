// Product quantization of narrow pieces, for which a tile would be mostly padding. A block keeps one codebook in shared
// memory. Tensor cores find each piece's best group of codewords, and direct differences decide within it.
#include "mma.cuh"

constexpr int THREADS = 128, MAX_WORDS = 256;
constexpr int GROUP = 8;  // The scan remembers groups of codewords: one compare per group, not per word.
constexpr int QUAD = 4;   // The lanes that share a row of a product, each with a group of its own.
constexpr int MOST_IN_TURN = 16;  // doubtful pieces that a warp measures together. With more, each lane takes its own.
constexpr int DEPTH = 8;  // values that one product takes

template <int WIDTH>
struct Piece : AlignedVector<float, WIDTH> {
  __device__ float distance(const Piece other) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) sum = fmaf((*this)[j] - other[j], (*this)[j] - other[j], sum);
    return sum;
  }

  __device__ float squared_norm(float scale) const {
    float sum = 0;
    for (const float value : this->value) sum = fmaf(value * scale, value * scale, sum);
    return sum;
  }

  // Values j and j + 1, with zeros past the end.
  __device__ float2 pair(int j) const {
    if constexpr (WIDTH % 2) return {j < WIDTH ? (*this)[j] : 0, j + 1 < WIDTH ? (*this)[j + 1] : 0};
    else return j < WIDTH ? reinterpret_cast<const float2&>((*this)[j]) : float2{};
  }
};

struct Match {
  float distance;
  int word;
};

// The nearest of `count` codewords, a power of two, by direct differences. Lanes start at different
// words: at the same place in different groups they would all read the same banks.
template <int UNROLLED, int WIDTH>
__device__ __forceinline__ Match nearest_word(const Piece<WIDTH>& piece, const Piece<WIDTH>* book,
                                              int first, int count) {
  Match best = {infinity(), first};
#pragma unroll UNROLLED
  for (int i = 0; i < count; ++i) {
    const int word = first + ((i + threadIdx.x) & (count - 1));
    const float distance = piece.distance(book[word]);
    if (distance < best.distance || (distance == best.distance && word < best.word)) best = {distance, word};
  }
  return best;
}

// The same among all codewords, for the piece that lane `owner` holds. The whole warp must call it.
template <int WIDTH>
__device__ int nearest_of_all(Piece<WIDTH> piece, int owner, const Piece<WIDTH>* book, int words) {
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) piece[j] = __shfl_sync(ALL_LANES, piece[j], owner);
  const int count = max(words / WARP, 1);
  const Match own = nearest_word<2>(piece, book, min(lane() * count, words - 1), count);
  return warp_reduce(own.distance == warp_reduce(own.distance, Min{}) ? own.word : MAX_WORDS, Min{});
}

struct Encoding {
  const float *x, *centres;  // without centres, x is the residual
  const int* labels;
  const float* codebooks;
  u8* codes;  // a byte for each piece
  i64 rows;
  int parts, words;
};

// Two values, each as the sum of two float16.
struct Split {
  u32 high, low;

  __device__ Split(float first, float second) {
    const __half2 rounded = __floats2half2_rn(first, second);
    const __half2 rest = __floats2half2_rn(first - __low2float(rounded), second - __high2float(rounded));
    high = reinterpret_cast<const u32&>(rounded), low = reinterpret_cast<const u32&>(rest);
  }
};

// DEPTH values of a warp's 32 pieces, as the left operands of two products: high parts, and then low ones.
struct Factors {
  u32 of_half[2][4];

  template <int WIDTH>
  __device__ void take(const Piece<WIDTH>& piece, int first, float scale) {
    __shared__ Quad<u32> staged[2][THREADS];
    const auto value = [&](int j) { return first + j < WIDTH ? piece[first + j] * scale : 0; };
    Quad<u32> parts[2];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const Split split(value(2 * pair), value(2 * pair + 1));
      parts[0][pair] = split.high, parts[1][pair] = split.low;
    }
    __syncwarp();  // the values before have been read
    staged[0][threadIdx.x] = parts[0], staged[1][threadIdx.x] = parts[1];
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_matrices(of_half[half], shared_address(&staged[lane() / 16][threadIdx.x - lane() + 16 * half + lane() % 16]));
  }
};

// The two lowest scores among groups, and the first codeword of the best.
struct Leaders {
  float best = infinity(), second = infinity();
  int first_word = 0;

  __device__ void meet(float score, int word) {
    second = fminf(second, fmaxf(best, score));
    if (score < best) first_word = word;
    best = fminf(best, score);
  }

  __device__ Leaders of_lane(int source) const {
    return {__shfl_sync(ALL_LANES, best, source), __shfl_sync(ALL_LANES, second, source),
            __shfl_sync(ALL_LANES, first_word, source)};
  }

  // Lanes 4 i to 4 i + 3 hold parts of those of the pieces 8 n + i, for each n. Returns those of this lane's piece.
  static __device__ Leaders gathered(Leaders (&parts)[QUAD]) {
    Leaders kept;
#pragma unroll
    for (int n = 0; n < QUAD; ++n) {
#pragma unroll
      for (int distance = 1; distance < QUAD; distance *= 2) {
        const Leaders other = parts[n].of_lane(lane() ^ distance);
        parts[n].meet(other.best, other.first_word);
        parts[n].second = fminf(parts[n].second, other.second);
      }
      if (lane() % QUAD == n) kept = parts[n];
    }
    return kept.of_lane(lane() % 8 * QUAD + lane() / 8);
  }
};

// Blocks that share rows are neighbours in the grid, so x is read from memory once.
template <int WIDTH, int ROWS>
__global__ void __launch_bounds__(THREADS) encode(const Encoding args) {
  constexpr int STEPS = ceil_div(WIDTH, DEPTH);
  __shared__ Piece<WIDTH> book[MAX_WORDS];
  __shared__ Quad<float> half_norms[MAX_WORDS / 2];  // two words' twice over, as the sums of a product start
  const auto pieces_of = [](const float* values) { return reinterpret_cast<const Piece<WIDTH>*>(values); };
  const i64 rows = args.rows, parts = args.parts;
  const int words = args.words, scanned = max(words, QUAD * GROUP);
  const i64 part = blockIdx.x % u32(parts);
  const i64 first_row = i64(blockIdx.x / u32(parts)) * ROWS * THREADS + threadIdx.x;

  Piece<WIDTH> pieces[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const i64 row = min(first_row + r * THREADS, rows - 1);
    pieces[r] = pieces_of(args.x)[row * parts + part];
    const auto centre = args.centres ? pieces_of(args.centres)[args.labels[row] * parts + part] : Piece<WIDTH>{};
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) pieces[r][j] -= centre[j];
  }
  float largest = 0;
#pragma unroll 2
  for (int word = threadIdx.x; word < scanned; word += THREADS) {
    const Piece<WIDTH> codeword = book[word] = pieces_of(args.codebooks)[part * words + (word & words - 1)];
    for (const float value : codeword.value) largest = fmaxf(largest, fabsf(value));
  }
  // A power of two brings that to about 2^11. A piece that float16 then cannot hold gets NaN for every score.
  const int exponent = __float_as_int(block_reduce<THREADS>(largest, Max{})) >> 23;
  const float scale = __int_as_float(min(2 * 127 + 11 - exponent, 254) << 23);
#pragma unroll 1
  for (int word = threadIdx.x; word < scanned; word += THREADS) {
    Quad<float>& own = half_norms[word % GROUP / 2 * (MAX_WORDS / GROUP) + word / GROUP];
    own[word % 2] = own[word % 2 + 2] = word < words ? 0.5f * book[word].squared_norm(scale) : infinity();
  }
  Factors factors[ROWS][STEPS];
#pragma unroll
  for (int i = 0; i < ROWS * STEPS; ++i) factors[i / STEPS][i % STEPS].take(pieces[i / STEPS], i % STEPS * DEPTH, -scale);
  __syncthreads();

  // |c|^2 / 2 - x.c orders codewords as the distance does. A product gives each lane two words of its group.
  Leaders leaders[ROWS][QUAD];
#pragma unroll 1
  for (int first = 0; first < scanned; first += QUAD * GROUP) {
    const int own_first = first + lane() % QUAD * GROUP;
    float lowest[ROWS][QUAD];
#pragma unroll
    for (int i = 0; i < GROUP; i += 2) {
      const Piece<WIDTH>& codeword = book[first + lane() / 8 * GROUP + i + lane() / QUAD % 2];
      const Quad<float> biases = half_norms[i / 2 * (MAX_WORDS / GROUP) + own_first / GROUP];
      float scores[ROWS][2 * QUAD];
#pragma unroll
      for (int n = 0; n < ROWS * 2 * QUAD; ++n) scores[n / 8][n % 8] = biases[n % 4];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const float2 pair = codeword.pair(step * DEPTH + 2 * (lane() % QUAD));
        const Split split(pair.x * scale, pair.y * scale);
        const u32 high_twice[2] = {split.high, split.high};
#pragma unroll
        for (int n = 0; n < 2 * ROWS; ++n) {
          multiply_step(scores[n / 2] + n % 2 * 4, factors[n / 2][step].of_half[n % 2], high_twice);
          multiply_half_step(scores[n / 2] + n % 2 * 4, factors[n / 2][step].of_half[n % 2], split.low);
        }
      }
#pragma unroll
      for (int n = 0; n < ROWS * QUAD; ++n) {
        const float lower = fminf(scores[n / QUAD][n % QUAD * 2], scores[n / QUAD][n % QUAD * 2 + 1]);
        lowest[n / QUAD][n % QUAD] = i ? fminf(lowest[n / QUAD][n % QUAD], lower) : lower;
      }
    }
#pragma unroll
    for (int n = 0; n < ROWS * QUAD; ++n) leaders[n / QUAD][n % QUAD].meet(lowest[n / QUAD][n % QUAD], own_first);
  }

  // That form cancels, so it only picks the group, and only when it wins by more than its rounding error.
  // A rival c has |c| <= |x| + distance, which bounds that error. The 1 is for low parts that underflow.
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Leaders own = Leaders::gathered(leaders[r]);
    Match match = nearest_word<(WIDTH <= 8 ? GROUP : 1)>(pieces[r], book, own.first_word, GROUP);
    const float window = (WIDTH + 2) * 0x1p-18f * (pieces[r].squared_norm(scale) + match.distance * scale * scale + 1);
    u32 unsure = __ballot_sync(ALL_LANES, !(own.second - own.best > window));
    if (__popc(unsure) > MOST_IN_TURN) match = nearest_word<2>(pieces[r], book, 0, words), unsure = 0;
    for (; unsure; unsure &= unsure - 1) {
      const int owner = __ffs(unsure) - 1, word = nearest_of_all(pieces[r], owner, book, words);
      if (lane() == owner) match.word = word;
    }
    const i64 row = first_row + r * THREADS;
    if (row < rows) args.codes[row * parts + part] = match.word;
  }
}

struct BitPacking {
  const u8* codes;
  u8* packed;
  i64 rows;
  int parts, nbits, code_size;
};

// Codes of 4 to 7 bits, one to a byte, become each row's little-endian bit stream.
template <class = void>
__global__ void __launch_bounds__(THREADS) pack_bits(const BitPacking args) {
  const auto [codes, packed, rows, parts, nbits, code_size] = args;
  const i64 byte = grid_thread(), row = byte / code_size;
  if (row >= rows) return;
  const int first_bit = byte % code_size * 8, first_part = first_bit / nbits;
  u32 bits = 0;
  for (int i = 0; i < 3 && first_part + i < parts; ++i) bits |= codes[row * parts + first_part + i] << i * nbits;
  packed[byte] = bits >> (first_bit - first_part * nbits);
}
