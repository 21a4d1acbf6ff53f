/* A folder of four IDX files: images and labels, for training and for testing. */
#pragma once

#include "examples/train/idx.h"

typedef struct split {
  idx_file images, labels;
} split;

typedef struct dataset {
  split train, test;
  int pixels, classes;
  float mean, deviation; /* of the training pixels */
  uint64_t checksum;     /* the CRC-32 of all images and labels */
} dataset;

/* Returns false on failure; then halay_last_error() names the file and the cause. */
bool dataset_load(const char *folder, dataset *result);
void dataset_free(dataset *self);

/* Writes the chosen samples' standardized pixels, and their labels. */
void dataset_fetch(const dataset *self, const split *from, const int64_t *indices, int count,
                   float *inputs, uint8_t *labels);
