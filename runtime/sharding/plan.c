#include "runtime/sharding/plan.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

/* A GPU's section is cut into this many buckets, so that all but the last can overlap the backward
 * pass. The bounds are on the bytes that a bucket sends. Below the minimum, latency takes over a
 * quarter of an NCCL call on NVLink; the maximum bounds the staging memory. On many ranks a shard
 * must not get so short that latency and padding count. */
enum { GPU_BUCKETS = 4 };
#define MIN_GPU_BUCKET_BYTES (32 * MIB)
#define MAX_GPU_BUCKET_BYTES (128 * MIB)
#define MIN_GPU_SHARD_BYTES (128 * KIB)

size_t plan_gpu_bucket_length(size_t section_length, size_t wire_width, int ranks) {
  size_t least = max_size(MIN_GPU_BUCKET_BYTES, (size_t)ranks * MIN_GPU_SHARD_BYTES) / wire_width;
  return max_size(
      least, min_size(divide_up(section_length, GPU_BUCKETS), MAX_GPU_BUCKET_BYTES / wire_width));
}

size_t plan_padded_length(size_t length) { return round_up(length, TENSOR_ALIGNMENT); }

halay_status grow_table(void *pointer, size_t count, size_t new_count, size_t item_bytes) {
  size_t room = 1;
  while (room <= new_count) room *= 2;
  char *items = NULL;
  memcpy(&items, pointer, sizeof items);
  if (!items || count < room / 2) items = realloc(items, room * item_bytes);
  if (!items) return OUT_OF_MEMORY("the plan");
  memset(items + count * item_bytes, 0, (new_count - count) * item_bytes);
  memcpy(pointer, &items, sizeof items);
  return HALAY_OK;
}

static size_t block_extent(const plan *self, size_t block) {
  return plan_padded_length(self->blocks[block].length);
}

/* Returns where a tensor starts. With equal shards, `shard_length` is not 0, and each shard ends at
 * a multiple of BLOCK_LENGTH. A tensor that would cross the end of a shard starts at such a
 * multiple too, so that the end falls between two of its blocks. */
static size_t place_tensor(size_t flat, size_t length, size_t shard_length) {
  bool crosses =
      shard_length > 0 && flat % shard_length + plan_padded_length(length) > shard_length;
  return crosses ? round_up(flat, BLOCK_LENGTH) : flat;
}

static size_t measure_section(const plan_input *input, size_t section, size_t shard_length) {
  size_t flat = 0;
  for (size_t index = 0; index < input->tensor_count; index++) {
    if (input->tensor_sections[index] != section) continue;
    size_t length = input->tensor_lengths[index];
    flat = place_tensor(flat, length, shard_length) + plan_padded_length(length);
  }
  return flat;
}

/* The section is divided evenly among its buckets, so that the last is not mostly padding. The end
 * of a shard wastes less than a block, so one more block in each shard always makes room. */
static size_t choose_shard_length(const plan_input *input, size_t section) {
  size_t total = max_size(measure_section(input, section, 0), 1);
  size_t shards =
      divide_up(total, max_size(input->bucket_lengths[section], 1)) * (size_t)input->size;
  size_t length = round_up(divide_up(total, shards), BLOCK_LENGTH);
  return measure_section(input, section, length) <= shards * length ? length
                                                                    : length + BLOCK_LENGTH;
}

static void cut_blocks(plan *self, const plan_input *input, size_t section, size_t shard_length) {
  plan_section *planned = &self->sections[self->section_count + section];
  planned->first_block = self->block_count;
  size_t flat = 0;
  for (size_t index = 0; index < input->tensor_count; index++) {
    if (input->tensor_sections[index] != section) continue;
    size_t length = input->tensor_lengths[index];
    flat = place_tensor(flat, length, shard_length);
    self->tensors[self->tensor_count + index] =
        (kernel_tensor){.flat = flat,
                        .first_block = (uint32_t)self->block_count,
                        .block_count = (uint32_t)divide_up(length, BLOCK_LENGTH)};
    for (size_t start = 0; start < length; start += BLOCK_LENGTH)
      self->blocks[self->block_count++] =
          (kernel_block){.flat = flat + start,
                         .tensor = (uint32_t)(self->tensor_count + index),
                         .length = (uint32_t)min_size(BLOCK_LENGTH, length - start)};
    flat += plan_padded_length(length);
  }
  planned->end_block = self->block_count;
  planned->flat_length = flat;
}

static void point_at_cuts(plan *self, size_t bucket) {
  size_t count = (size_t)self->ranks + 1;
  self->buckets[bucket].block_cuts = (size_t *)self->cut_tables.data + 2 * count * bucket;
  self->buckets[bucket].cuts = self->buckets[bucket].block_cuts + count;
}

/* Returns NULL if memory is short. */
static plan_bucket *add_bucket(plan *self, size_t section, size_t flat) {
  size_t index = self->bucket_count;
  size_t capacity = self->cut_tables.capacity;
  size_t bytes = 2 * ((size_t)self->ranks + 1) * sizeof(size_t);
  if (grow_table(&self->buckets, index, index + 1, sizeof *self->buckets) != HALAY_OK ||
      buffer_reserve(&self->cut_tables, (index + 1) * bytes) != HALAY_OK)
    return NULL;
  self->buckets[index] = (plan_bucket){.section = section, .flat = flat};
  bool has_moved = self->cut_tables.capacity != capacity;
  for (size_t i = has_moved ? 0 : index; i <= index; i++) point_at_cuts(self, i);
  return &self->buckets[self->bucket_count++];
}

static halay_status cut_equal_buckets(plan *self, const plan_input *input, size_t index,
                                      size_t shard_length) {
  plan_section *section = &self->sections[index];
  size_t bucket_length = shard_length * (size_t)input->size;
  section->flat_length = round_up(section->flat_length, bucket_length);
  size_t block = section->first_block;
  for (size_t flat = 0; flat < section->flat_length; flat += bucket_length) {
    plan_bucket *bucket = add_bucket(self, index, flat);
    if (!bucket) return OUT_OF_MEMORY("the plan");
    for (size_t rank = 0; rank <= (size_t)input->size; rank++) {
      while (block < section->end_block && self->blocks[block].flat < flat + rank * shard_length)
        block++;
      bucket->block_cuts[rank] = block;
      bucket->cuts[rank] = rank * shard_length;
    }
  }
  return HALAY_OK;
}

/* Every bucket is split among all ranks, so that all of them have work whichever tensors are
 * frozen. Each boundary goes where it best evens out the ranks' totals so far, which are in
 * `owned`. */
static void split_among_ranks(const plan *self, const plan_input *input, plan_bucket *bucket,
                              size_t block, size_t end, size_t length, size_t *owned) {
  size_t ranks = (size_t)input->size;
  size_t total = length;
  for (size_t rank = 0; rank < ranks; rank++) total += owned[rank];
  size_t owned_up_to_here = 0;
  size_t taken = 0;
  for (size_t rank = 0; rank < ranks; rank++) {
    bucket->block_cuts[rank] = block;
    bucket->cuts[rank] = taken;
    owned_up_to_here += owned[rank];
    size_t fair = input->shares ? (size_t)((double)total * input->shares[rank + 1])
                                : total * (rank + 1) / ranks;
    for (; block < end && owned_up_to_here + block_extent(self, block) / 2 <= fair; block++) {
      size_t extent = block_extent(self, block);
      owned[rank] += extent;
      owned_up_to_here += extent;
      taken += extent;
    }
  }
  bucket->block_cuts[ranks] = end;
  bucket->cuts[ranks] = length;
}

static halay_status cut_buckets(plan *self, const plan_input *input, size_t section,
                                size_t bucket_length) {
  size_t end = self->sections[section].first_block;
  while (end < self->sections[section].end_block) {
    size_t first = end;
    size_t length = block_extent(self, end++);
    while (end < self->sections[section].end_block &&
           length + block_extent(self, end) <= bucket_length)
      length += block_extent(self, end++);
    plan_bucket *bucket = add_bucket(self, section, self->blocks[first].flat);
    if (!bucket) return OUT_OF_MEMORY("the plan");
    split_among_ranks(self, input, bucket, first, end, length, self->owned);
  }
  return HALAY_OK;
}

static size_t most_blocks_owned(const plan *self) {
  size_t most = 0;
  for (int rank = 0; rank < self->ranks; rank++) {
    size_t count = 0;
    for (size_t i = 0; i < self->bucket_count; i++)
      count += self->buckets[i].block_cuts[rank + 1] - self->buckets[i].block_cuts[rank];
    most = max_size(most, count);
  }
  return most;
}

void plan_assign_norm_indices(plan *self) {
  size_t least_each = self->equal_shards ? most_blocks_owned(self) : 0;
  size_t index = 0;
  for (int rank = 0; rank < self->ranks; rank++) {
    for (size_t i = 0; i < self->bucket_count; i++) {
      const size_t *cuts = self->buckets[i].block_cuts;
      for (size_t block = cuts[rank]; block < cuts[rank + 1]; block++)
        self->blocks[block].norm_index = (uint32_t)index++;
    }
    index = max_size(index, (size_t)(rank + 1) * least_each);
    self->norm_cuts[rank + 1] = index * sizeof(kernel_norms);
  }
}

static void place_state(plan *self, const plan_input *input, size_t first_bucket) {
  for (size_t i = first_bucket; i < self->bucket_count; i++) {
    const plan_bucket *bucket = &self->buckets[i];
    plan_section *section = &self->sections[bucket->section];
    size_t shard = bucket->cuts[input->rank + 1] - bucket->cuts[input->rank];
    section->longest_shard = max_size(section->longest_shard, shard);
    size_t end = bucket->block_cuts[input->end_held];
    for (size_t block = bucket->block_cuts[input->first_held]; block < end; block++) {
      self->tensors[self->blocks[block].tensor].is_held = true;
      self->blocks[block].state = section->state_length;
      section->state_length += block_extent(self, block);
    }
  }
}

static halay_status make_room(plan *self, const plan_input *input) {
  size_t blocks = self->block_count;
  for (size_t i = 0; i < input->tensor_count; i++)
    blocks += divide_up(input->tensor_lengths[i], BLOCK_LENGTH);
  if (blocks > INT32_MAX / sizeof(kernel_norms))
    return FAIL(HALAY_ERROR_UNSUPPORTED, "the model has %zu blocks; the most is %zu", blocks,
                INT32_MAX / sizeof(kernel_norms));
  if (!self->owned) TRY(grow_table(&self->owned, 0, (size_t)input->size, sizeof(size_t)));
  if (!self->norm_cuts)
    TRY(grow_table(&self->norm_cuts, 0, (size_t)input->size + 1, sizeof(size_t)));
  TRY(grow_table(&self->tensors, self->tensor_count, self->tensor_count + input->tensor_count,
                 sizeof *self->tensors));
  TRY(grow_table(&self->sections, self->section_count, self->section_count + input->section_count,
                 sizeof *self->sections));
  return grow_table(&self->blocks, self->block_count, blocks, sizeof *self->blocks);
}

halay_status plan_extend(plan *self, const plan_input *input) {
  self->ranks = input->size;
  self->equal_shards = input->equal_shards;
  TRY(make_room(self, input));
  size_t first_bucket = self->bucket_count;
  for (size_t i = 0; i < input->section_count; i++) {
    size_t section = self->section_count + i;
    size_t shard_length = input->equal_shards ? choose_shard_length(input, i) : 0;
    cut_blocks(self, input, i, shard_length);
    TRY(input->equal_shards ? cut_equal_buckets(self, input, section, shard_length)
                            : cut_buckets(self, input, section, input->bucket_lengths[i]));
  }
  place_state(self, input, first_bucket);
  self->tensor_count += input->tensor_count;
  self->section_count += input->section_count;
  return HALAY_OK;
}

void plan_truncate(plan *self, const plan *before) {
  for (size_t i = before->bucket_count; i < self->bucket_count && !self->equal_shards; i++)
    for (int rank = 0; rank < self->ranks; rank++)
      self->owned[rank] -= self->buckets[i].cuts[rank + 1] - self->buckets[i].cuts[rank];
  self->tensor_count = before->tensor_count;
  self->block_count = before->block_count;
  self->bucket_count = before->bucket_count;
  self->section_count = before->section_count;
}

void plan_free(plan *self) {
  free(self->cut_tables.data);
  free(self->tensors);
  free(self->blocks);
  free(self->buckets);
  free(self->sections);
  free(self->owned);
  free(self->norm_cuts);
  *self = (plan){0};
}

size_t bucket_of(const plan *self, size_t block) {
  size_t low = 0;
  for (size_t high = self->bucket_count; low < high;) {
    size_t middle = (low + high) / 2;
    if (self->buckets[middle].block_cuts[self->ranks] <= block)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}
