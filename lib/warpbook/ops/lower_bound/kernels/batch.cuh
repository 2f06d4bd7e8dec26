// What every search kernel is given: the sorted keys, and a batch of needles with room for the answers.
#pragma once
#include "order.cuh"

// Where a haystack's table or tree lies, if it has one. A tree has both sizes, and a resident copy a spacing.
struct Guide {
  void* memory;
  i32 fanout, spacing;
};

// Keys in ascending order. A descending haystack is read backwards, with a negative step.
// With an Index type, it is the sorter that is in order.
template <class KeyType, class Index = void>
struct Haystack {
  using Key = KeyType;

  const Key* keys;
  const Index* sorter;
  i64 size, step, sorter_step;
  i64 next_keys, next_sorter;  // the steps to the next haystack of a batch
  Guide guide;

  __device__ Haystack in_batch(i64 number) const {
    Haystack other = *this;
    other.keys += number * next_keys;
    if constexpr (!is_same<Index, void>) other.sorter += number * next_sorter;
    return other;
  }

  __device__ Key operator[](i64 i) const {
    if constexpr (!is_same<Index, void>) i = min(u64(sorter[i * sorter_step]), u64(size - 1));  // never a stray read
    return keys[i * step];
  }
};

struct Strides {
  i64 row, column;
};

// The needles are numbered row by row. Each haystack takes `needles_each` of them, in turn.
template <class Keys, class Needle>
struct Batch {
  using Key = typename Keys::Key;

  Keys haystack;  // the first
  i64 haystacks;
  const Needle* needles;
  void* answers;
  i64 size, needles_each, columns;
  Strides needle_steps, answer_steps;
  i32 answer_bytes;  // 8 or 4 for a position, and 1 for whether the needle is there
  bool upper;        // whether keys that equal the needle count
  bool descending;   // whether a position counts from the other end

  __device__ i64 offset(i64 i, Strides steps) const {
    if (columns == size) return i * steps.column;
    return u64(i) / columns * steps.row + u64(i) % columns * steps.column;
  }

  __device__ Needle operator[](i64 i) const { return needles[offset(i, needle_steps)]; }

  __device__ Cut<Key> cut(Needle needle) const { return cut_at<Key>(needle, upper); }

  // Answers needle i, given how many of its haystack's keys precede its cut.
  __device__ void answer(i64 i, Needle needle, const Keys& keys, i64 count) const {
    i64 at = offset(i, answer_steps), position = descending ? keys.size - count : count;
    if (answer_bytes == 8) {
      static_cast<i64*>(answers)[at] = position;
    } else if (answer_bytes == 4) {
      static_cast<i32*>(answers)[at] = position;
    } else {
      static_cast<bool*>(answers)[at] = count < keys.size && compare(keys[count], needle) == 0;
    }
  }
};
