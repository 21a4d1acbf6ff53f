/* Properties of the plan, on seeded models and up to 1,024 ranks. */
#include "runtime/sharding/plan.h"
#include "tests/support/check.h"
#include "tests/support/noise.h"

enum { TRIALS = 200, MAX_TENSORS = 40, SECTIONS = 3 };

typedef struct example {
  size_t lengths[MAX_TENSORS], sections[MAX_TENSORS], bucket_lengths[SECTIONS];
  plan_input input;
} example;

static void make_example(example *self, uint64_t seed) {
  static const size_t limits[] = {1, 40, 5000, 400000};
  static const int sizes[] = {1, 2, 3, 4, 7, 64, 1024};
  size_t count = 1 + noise_below(&seed, MAX_TENSORS);
  for (size_t i = 0; i < count; i++) {
    size_t limit = limits[noise_below(&seed, COUNT(limits))];
    self->lengths[i] = noise_below(&seed, limit);
    self->sections[i] = i * SECTIONS / count;
  }
  for (size_t i = 0; i < SECTIONS; i++) self->bucket_lengths[i] = noise_below(&seed, 300000);
  int size = sizes[noise_below(&seed, COUNT(sizes))];
  self->input = (plan_input){.rank = (int)noise_below(&seed, (size_t)size),
                             .size = size,
                             .tensor_count = count,
                             .section_count = SECTIONS,
                             .tensor_lengths = self->lengths,
                             .tensor_sections = self->sections,
                             .bucket_lengths = self->bucket_lengths};
  self->input.first_held = self->input.rank;
  self->input.end_held = self->input.rank + 1;
}

static halay_status plan_build(const plan_input *input, plan *made) {
  *made = (plan){0};
  TRY(plan_extend(made, input));
  plan_assign_norm_indices(made);
  return HALAY_OK;
}

static void expect_blocks_to_tile_tensors(const plan *made, const plan_input *input) {
  for (size_t index = 0; index < input->tensor_count; index++) {
    const kernel_tensor *tensor = &made->tensors[index];
    size_t covered = 0;
    assert_int_equal(tensor->flat % TENSOR_ALIGNMENT, 0);
    for (size_t i = 0; i < tensor->block_count; i++) {
      const kernel_block *block = &made->blocks[tensor->first_block + i];
      assert_int_equal(block->tensor, index);
      assert_int_equal(block->flat, tensor->flat + i * BLOCK_LENGTH);
      covered += block->length;
    }
    assert_int_equal(covered, input->tensor_lengths[index]);
  }
}

/* Returns how many elements the rank owns. */
static size_t expect_consistent_shards(const plan *made, int rank) {
  size_t owned = 0;
  size_t slot = made->norm_cuts[rank] / sizeof(kernel_norms);
  for (size_t i = 0; i < made->bucket_count; i++) {
    const plan_bucket *bucket = &made->buckets[i];
    size_t length = 0;
    for (size_t block = bucket->block_cuts[rank]; block < bucket->block_cuts[rank + 1]; block++) {
      assert_int_equal(made->blocks[block].norm_index, slot++);
      length += plan_padded_length(made->blocks[block].length);
    }
    assert_int_equal(bucket->cuts[rank + 1] - bucket->cuts[rank], length);
    owned += length;
  }
  assert_int_equal(slot * sizeof(kernel_norms), made->norm_cuts[rank + 1]);
  return owned;
}

TEST(every_block_has_one_owner_and_the_shares_are_even) {
  for (uint64_t seed = 0; seed < TRIALS; seed++) {
    example trial;
    plan made;
    make_example(&trial, seed);
    OK(plan_build(&trial.input, &made));
    expect_blocks_to_tile_tensors(&made, &trial.input);
    size_t next = 0;
    size_t total = 0;
    for (size_t i = 0; i < made.bucket_count; i++) {
      const plan_bucket *bucket = &made.buckets[i];
      size_t length = bucket->cuts[trial.input.size];
      assert_int_equal(bucket->block_cuts[0], next);
      next = bucket->block_cuts[trial.input.size];
      assert_true(length <= trial.bucket_lengths[bucket->section] || length <= BLOCK_LENGTH);
      total += length;
    }
    assert_int_equal(next, made.block_count);
    for (int rank = 0; rank < trial.input.size; rank++) {
      size_t owned = expect_consistent_shards(&made, rank);
      NEAR((double)owned, (double)total / trial.input.size, 2 * BLOCK_LENGTH);
      if (rank != trial.input.rank) continue;
      for (size_t i = 0; i < SECTIONS; i++) owned -= made.sections[i].state_length;
      assert_int_equal(owned, 0);
    }
    plan_free(&made);
  }
}

static void expect_equal_shards(const plan *made, const plan_bucket *bucket, int ranks,
                                size_t *slots) {
  size_t shard = bucket->cuts[1];
  assert_true(bucket->flat + shard * (size_t)ranks <= made->sections[bucket->section].flat_length);
  for (int rank = 0; rank < ranks; rank++) {
    size_t start = bucket->flat + (size_t)rank * shard;
    assert_int_equal(bucket->cuts[rank + 1], (size_t)(rank + 1) * bucket->cuts[1]);
    for (size_t i = bucket->block_cuts[rank]; i < bucket->block_cuts[rank + 1]; i++) {
      assert_in_range(made->blocks[i].flat, start, start + shard - made->blocks[i].length);
      assert_int_equal(made->blocks[i].norm_index * sizeof(kernel_norms),
                       made->norm_cuts[rank] + slots[rank]++ * sizeof(kernel_norms));
    }
    assert_true(slots[rank] * sizeof(kernel_norms) <= made->norm_cuts[1]);
    assert_int_equal(made->norm_cuts[rank], (size_t)rank * made->norm_cuts[1]);
  }
}

TEST(equal_shards_hold_whole_blocks_with_little_padding) {
  for (uint64_t seed = 0; seed < TRIALS; seed++) {
    example trial;
    plan made;
    make_example(&trial, seed);
    trial.input.equal_shards = true;
    OK(plan_build(&trial.input, &made));
    expect_blocks_to_tile_tensors(&made, &trial.input);
    size_t *slots = zeros((size_t)trial.input.size, sizeof *slots);
    size_t next = 0;
    size_t allowed = 0;
    for (size_t i = 0; i < made.bucket_count; i++) {
      assert_int_equal(made.buckets[i].block_cuts[0], next);
      next = made.buckets[i].block_cuts[trial.input.size];
      expect_equal_shards(&made, &made.buckets[i], trial.input.size, slots);
      allowed += 2 * BLOCK_LENGTH * (size_t)trial.input.size;
    }
    assert_int_equal(next, made.block_count);
    for (size_t i = 0; i < made.tensor_count; i++) allowed += plan_padded_length(trial.lengths[i]);
    assert_true(made.sections[0].flat_length + made.sections[1].flat_length +
                    made.sections[2].flat_length <=
                allowed);
    free(slots);
    plan_free(&made);
  }
}

static void extend_by_section(plan *self, const example *trial, size_t section) {
  size_t first = 0;
  while (first < trial->input.tensor_count && trial->sections[first] < section) first++;
  plan_input input = trial->input;
  input.tensor_count = 0;
  for (size_t i = first; i < trial->input.tensor_count; i++)
    input.tensor_count += trial->sections[i] == section;
  input.section_count = 1;
  input.tensor_lengths = trial->lengths + first;
  input.tensor_sections = (size_t[MAX_TENSORS]){0};
  input.bucket_lengths = trial->bucket_lengths + section;
  OK(plan_extend(self, &input));
}

static void expect_same_plans(const plan *one, const plan *other) {
  size_t cut_bytes = ((size_t)one->ranks + 1) * sizeof(size_t);
  assert_int_equal(one->block_count, other->block_count);
  assert_int_equal(one->bucket_count, other->bucket_count);
  assert_memory_equal(one->sections, other->sections, SECTIONS * sizeof *one->sections);
  assert_memory_equal(one->norm_cuts, other->norm_cuts, cut_bytes);
  for (size_t i = 0; i < one->block_count; i++) {
    assert_int_equal(one->blocks[i].flat, other->blocks[i].flat);
    assert_int_equal(one->blocks[i].state, other->blocks[i].state);
    assert_int_equal(one->blocks[i].tensor, other->blocks[i].tensor);
    assert_int_equal(one->blocks[i].norm_index, other->blocks[i].norm_index);
  }
  for (size_t i = 0; i < one->bucket_count; i++) {
    assert_int_equal(one->buckets[i].section, other->buckets[i].section);
    assert_memory_equal(one->buckets[i].block_cuts, other->buckets[i].block_cuts, cut_bytes);
    assert_memory_equal(one->buckets[i].cuts, other->buckets[i].cuts, cut_bytes);
  }
}

TEST(a_plan_is_the_same_in_pieces_and_after_truncations) {
  for (uint64_t seed = 0; seed < TRIALS; seed++) {
    example trial;
    plan whole;
    plan pieces = {0};
    make_example(&trial, seed);
    trial.input.equal_shards = seed % 2;
    OK(plan_build(&trial.input, &whole));
    for (size_t section = 0; section < SECTIONS; section++) {
      const plan before = pieces;
      OK(plan_extend(&pieces, &trial.input));
      plan_truncate(&pieces, &before);
      extend_by_section(&pieces, &trial, section);
    }
    plan_assign_norm_indices(&pieces);
    expect_blocks_to_tile_tensors(&pieces, &trial.input);
    expect_same_plans(&whole, &pieces);
    plan_free(&whole);
    plan_free(&pieces);
  }
}

TEST(offsets_past_32_bits_are_kept) {
  size_t length = ((size_t)1 << 32) + 5;
  plan made;
  OK(plan_build(&(plan_input){.size = 1,
                              .end_held = 1,
                              .tensor_count = 1,
                              .section_count = 1,
                              .tensor_lengths = &length,
                              .tensor_sections = (size_t[]){0},
                              .bucket_lengths = (size_t[]){1 << 24}},
                &made));
  const kernel_block *last = &made.blocks[made.block_count - 1];
  assert_int_equal(last->flat + last->length, length);
  assert_int_equal(last->state, last->flat);
  plan_free(&made);
}

TEST(gpu_buckets_grow_with_the_model_in_the_bytes_that_travel) {
  const size_t mib = 1 << 20;
  assert_int_equal(plan_gpu_bucket_length(1000, 4, 8), 8 * mib);
  assert_int_equal(plan_gpu_bucket_length(1000, 2, 8), 16 * mib);
  assert_int_equal(plan_gpu_bucket_length(100 * mib, 4, 8), 25 * mib);
  assert_int_equal(plan_gpu_bucket_length(7000 * mib, 4, 8), 32 * mib);
  assert_int_equal(plan_gpu_bucket_length(7000 * mib, 2, 8), 64 * mib);
  assert_int_equal(plan_gpu_bucket_length(1000, 4, 2048), 64 * mib);
}

/* Each commit may add a section. A search of all tensors for each section would never end here. */
/* This would take hours if a commit's work grew with the sections before it. */
TEST(half_a_million_commits_each_append_a_section) {
  enum { MANY = 500000 };
  plan made = {0};
  for (size_t i = 0; i < MANY; i++)
    OK(plan_extend(&made, &(plan_input){.size = 1,
                                        .end_held = 1,
                                        .equal_shards = true,
                                        .tensor_count = 1,
                                        .section_count = 1,
                                        .tensor_lengths = (size_t[]){1},
                                        .tensor_sections = (size_t[]){0},
                                        .bucket_lengths = (size_t[]){1}}));
  assert_int_equal(made.bucket_count, MANY);
  assert_int_equal(made.blocks[made.buckets[MANY - 1].block_cuts[0]].tensor, MANY - 1);
  plan_free(&made);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(gpu_buckets_grow_with_the_model_in_the_bytes_that_travel),
      cmocka_unit_test(every_block_has_one_owner_and_the_shares_are_even),
      cmocka_unit_test(equal_shards_hold_whole_blocks_with_little_padding),
      cmocka_unit_test(a_plan_is_the_same_in_pieces_and_after_truncations),
      cmocka_unit_test(half_a_million_commits_each_append_a_section),
      cmocka_unit_test(offsets_past_32_bits_are_kept),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
