// Threefry-2x32 with 20 rounds (Salmon et al., 2011), the cipher behind JAX's random numbers.
#pragma once

// `Word` is an unsigned integer of 32 bits, or a vector of them.
template <class Word> INLINE void encrypt(Word key0, Word key1, Word& x, Word& y) {
  const Word keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu};
  const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  x += key0, y += key1;
#pragma GCC unroll 5
  for (unsigned group = 1; group <= 5; ++group) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      const int by = rotations[(group - 1) % 2][round];
      x += y;
      y = (y << by | y >> (32 - by)) ^ x;
    }
    x += keys[group % 3], y += keys[(group + 1) % 3] + group;
  }
}
