/* The program that --doctor runs on every rank. Rank 0 prints what the ranks find. */
#pragma once

#define AS_DOCTOR "--as-doctor"

int doctor_main(void);
