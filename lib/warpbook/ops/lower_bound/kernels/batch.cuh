// What every search kernel is given: the sorted keys, and a batch of needles with room for the answers.
#pragma once
#include "order.cuh"

template <class Key>
struct Haystack {
  const Key* keys;
  i64 size, step;

  __device__ Key operator[](i64 i) const { return keys[i * step]; }
};

enum Question : i64 { LOWER_BOUND, UPPER_BOUND, BINARY_SEARCH };

template <class Key, class Needle>
struct Batch {
  struct Steps {
    i64 row, column;
  };

  Haystack<Key> haystack;
  Question question;
  i64 size;
  const Needle* needles;
  void* answers;  // bool for BINARY_SEARCH, else i64
  i64 columns;
  Steps needle_steps, answer_steps;

  __device__ i64 offset(i64 i, Steps steps) const {
    if (columns == size) return i * steps.column;
    return u64(i) / columns * steps.row + u64(i) % columns * steps.column;
  }

  __device__ Needle operator[](i64 i) const { return needles[offset(i, needle_steps)]; }

  __device__ Cut<Key> cut(Needle needle) const { return cut_at<Key>(needle, question == UPPER_BOUND); }

  // Answers needle i, given how many keys precede its cut.
  __device__ void answer(i64 i, Needle needle, i64 position) const {
    i64 at = offset(i, answer_steps);
    if (question == BINARY_SEARCH) {
      static_cast<bool*>(answers)[at] = position < haystack.size && compare(haystack[position], needle) == 0;
    } else {
      static_cast<i64*>(answers)[at] = position;
    }
  }
};
